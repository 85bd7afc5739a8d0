"""Makes Horovod use the chosen network.

Horovod 0.28 heeds HOROVOD_GLOO_IFACE only for its first connections. Those that carry the tensors listen on
whatever `gethostname` resolves to, which on Debian is 127.0.1.1. So while Horovod connects, its own library, and
no other code, is given the chosen address as the host's name.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from typing import Any

from .debuglog import suppress

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, link
_RELOCATION = struct.Struct("<Q4xI8x")  # address, symbol
_SYMBOL_SIZE = 24
_SHT_RELA = 4
_callbacks: list[Any] = []  # native code may still be inside one when the context ends


@contextlib.contextmanager
def hostname_seen_as(library: ctypes.CDLL, address: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if address:
            with suppress(OSError, ValueError, IndexError, struct.error):
                _redirect(library, address.encode() + b"\0", undo)
        yield


def _redirect(library: ctypes.CDLL, name: bytes, undo: contextlib.ExitStack) -> None:
    def gethostname(buffer: int, room: int) -> int:
        ctypes.memmove(buffer, name, min(room, len(name)))
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(gethostname))
    pointer = struct.pack("<Q", ctypes.cast(_callbacks[-1], ctypes.c_void_p).value)
    path = os.path.realpath(library._name)
    with open("/proc/self/maps") as maps:
        base = [int(line.partition("-")[0], 16) for line in maps if line.rstrip().endswith(" " + path)][0]  # noqa: RUF015
    # Through this file a wrong address is an error, not a crash, and read-only tables can be written.
    memory = os.open("/proc/self/mem", os.O_RDWR)
    undo.callback(os.close, memory)
    for slot in _import_slots(path, b"gethostname\0"):
        original = os.pread(memory, 8, base + slot)
        os.pwrite(memory, pointer, base + slot)
        undo.callback(os.pwrite, memory, original, base + slot)


def _import_slots(path: str, symbol: bytes) -> list[int]:
    """Where the library keeps its pointers to an imported function, relative to where it is loaded."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        if elf[:6] != _ELF64_LITTLE_ENDIAN:
            return []
        table, count = struct.unpack_from("<Q12xH", elf, 0x28)
        sections = list(_SECTION.iter_unpack(elf[table : table + count * _SECTION.size]))
        slots = []
        for kind, offset, size, link in sections:
            if kind != _SHT_RELA:
                continue
            symbols = sections[link][1]
            names = sections[sections[link][3]][1]
            for address, index in _RELOCATION.iter_unpack(elf[offset : offset + size]):
                name = index and names + struct.unpack_from("<I", elf, symbols + index * _SYMBOL_SIZE)[0]
                if name and elf[name : name + len(symbol)] == symbol:
                    slots.append(address)
        return slots
