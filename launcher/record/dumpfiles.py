"""Finding and reading the files into which torch's flight recorder was dumped."""

import io
import json
import os
import pickle
import re
import stat
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from launcher import wording
from launcher.diagnosis.checked import Malformed
from launcher.diagnosis.dumps import Dump, summarise
from launcher.errors import Refused
from launcher.record.limited import LimitExceeded, call_with_limits
from launcher.spec.entry import MAX_WORKERS

MAX_BYTES = 256 << 20
# What reading one file may take. Each is several times what torch's own dumps need.
_BASE_MEMORY, _MEMORY_PER_BYTE = 256 << 20, 30
_BASE_SECONDS, _BYTES_PER_SECOND = 1.5, 2 << 20
_LARGEST_SUMMARY = 16 << 20
_TOO_COSTLY = "reading it crashed, or took far more memory or time than a dump needs"
_NAME = re.compile(r"(.*?)([0-9]{1,9})(\.(?:json|pkl|pickle))?", re.IGNORECASE | re.DOTALL)
_WHERE_DUMPS_ARE = (
    "torch writes one for each rank on a timeout, at TORCH_FR_DUMP_TEMP_FILE followed by the rank."
)


class Unreadable(NamedTuple):
    """A rank's dump file that could not be read, and why."""

    rank: int
    path: str
    reason: str


class DumpSet(NamedTuple):
    """The flight-recorder dumps of one job, by rank."""

    dumps: dict[int, Dump]
    unreadable: list[Unreadable]
    world_size: int

    @property
    def missing(self) -> list[int]:
        """The ranks that have no file at all."""
        return sorted(
            set(range(self.world_size)) - self.dumps.keys() - {each.rank for each in self.unreadable}
        )


class _NotADump(Exception):
    """The file cannot be used as a dump. The message says why."""


class _DataOnly(pickle.Unpickler):
    """A pickle can run code only through the classes and functions that it names, and a dump names none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NotADump(
            f"it is a pickle that contains code ({wording.clip(f'{module}.{name}', 60)}), which is never run"
        )


def read_dumps(paths: Sequence[str]) -> DumpSet:
    dumps: dict[int, Dump] = {}
    files: dict[int, str] = {}
    unreadable = []
    for path, rank in _files(paths).items():
        try:
            dump = _read(path)
        except _NotADump as error:
            unreadable.append(Unreadable(rank, path, str(error)))
            continue
        if rank in dumps:
            raise Refused(
                f"{files[rank]} and {path} are both dumps of rank {rank}\n  Give the files of only one job."
            )
        if rank >= MAX_WORKERS:
            raise Refused(
                f"{path} would be rank {rank:,}, over the limit of {MAX_WORKERS:,}\n"
                "  Rename it so that the name ends with its rank."
            )
        dumps[rank] = dump
        files[rank] = path
    if not dumps:
        reasons = "".join(f"\n  {each.path}: {each.reason}" for each in unreadable[:5])
        raise Refused(
            f"there is no dump that can be read in {wording.some(paths)}{reasons}\n  {_WHERE_DUMPS_ARE}"
        )
    # A folder may hold other numbered files, such as checkpoints.
    prefixes = {_prefix(path) for path in files.values()}
    unreadable = [each for each in unreadable if each.path in paths or _prefix(each.path) in prefixes]
    ranks = [*dumps, *(each.rank for each in unreadable if each.rank < MAX_WORKERS)]
    return DumpSet(dumps, unreadable, max(max(ranks) + 1, *(dump.world_size for dump in dumps.values())))


def _files(paths: Sequence[str]) -> dict[str, int]:
    """Each file, with its rank."""
    found: dict[str, tuple[str, int]] = {}
    for path in paths:
        try:
            is_folder = stat.S_ISDIR(os.stat(path).st_mode)
            if is_folder:
                files = [os.path.join(path, name) for name in sorted(os.listdir(path))]
            else:
                files = [path]
        except OSError as error:
            raise Refused(
                f"cannot read {path}: {error.strerror}\n  Give the dumps, or their folder."
            ) from None
        for file in files:
            match = _NAME.fullmatch(os.path.basename(file))
            if match and os.path.isfile(file):
                found.setdefault(os.path.realpath(file), (file, int(match[2])))
            elif not is_folder:
                if match:
                    problem = "is not a plain file"
                else:
                    problem = "does not end in a rank"
                raise Refused(f"{file} {problem}\n  Dumps have names such as trace_3 or trace_3.json.")
    return dict(found.values())


def _prefix(path: str) -> str:
    return _NAME.sub(r"\1", os.path.basename(path))


def _read(path: str) -> Dump:
    """A pickle of a hundred bytes can overflow the C stack or take years to load, so a child process reads it."""
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise _NotADump(f"it is larger than the limit of {wording.size(MAX_BYTES)}")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise _NotADump(error.strerror) from None
    memory = _BASE_MEMORY + _MEMORY_PER_BYTE * len(data)
    seconds = _BASE_SECONDS + len(data) / _BYTES_PER_SECOND
    try:
        result = call_with_limits(lambda: _dump_or_reason(data), memory, seconds)
    except LimitExceeded:
        raise _NotADump(_TOO_COSTLY) from None
    if isinstance(result, str):
        raise _NotADump(result)
    return result


def _dump_or_reason(data: bytes) -> Dump | str:
    try:
        if data.startswith(pickle.PROTO):
            document = _DataOnly(io.BytesIO(data)).load()
        else:
            document = json.loads(data)
    except _NotADump as error:
        return str(error)
    except Exception:  # a damaged pickle can raise almost anything
        if data:
            return "it is cut off or damaged, or is neither a pickle nor JSON"
        return "it is empty"
    try:
        dump = summarise(document)
    except Malformed:
        return "it is not a flight-recorder dump of torch 2.4 or newer"
    # A pickle can refer to one value many times. Written out, each counts, as it will in the diagnosis.
    if len(json.dumps(dump, default=list)) > _LARGEST_SUMMARY:
        return _TOO_COSTLY
    return dump
