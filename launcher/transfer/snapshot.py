"""The selected files as they were at the launch, so that every host gets the same, a late spare included."""

import functools
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence

from launcher import protocol as p
from launcher.common.threads import in_thread
from launcher.errors import Refused
from launcher.transfer.fetched import FetchedFiles
from launcher.transfer.host.pieces import Hash
from launcher.transfer.mover import Files, Piece, piece_starts
from launcher.transfer.selection import Selection, unreadable

_BATCH_BYTES = 1 << 20


class Snapshot:
    """Blocks while it is made."""

    def __init__(self, selection: Selection, fetched: FetchedFiles) -> None:
        origin = os.fsencode(f"{os.uname().nodename}:{selection.root}")
        readable = re.sub(r"[^\w.-]", "_", selection.root.name, flags=re.ASCII)[:40]
        self.name = f"{readable}-{hashlib.sha256(origin).hexdigest()[:8]}"
        self.id = os.urandom(8).hex()
        self.entries: list[p.SyncEntry] = []
        self._offsets: list[int] = []
        try:
            self._store = tempfile.TemporaryFile()  # noqa: SIM115 - open until close()
            for path, status in selection.entries.items():
                source = os.path.join(selection.root, path)
                self._offsets.append(self._store.tell())
                kind, content, size = self._take(source, status)
                yields_to = fetched.yields_to(source, status)
                self.entries.append(
                    p.SyncEntry(path=path, kind=kind, content=content, size=size, yields_to=yields_to)
                )
            self._store.flush()
        except OSError as error:
            if error.filename:
                raise unreadable(error) from None
            raise Refused(f"--sync cannot keep its copy: {error}\n  Free some space in TMPDIR.") from None

    async def send(self, files: Files, wanted: Sequence[int]) -> None:
        """Writes these entries' contents to a host."""

        async def pieces() -> AsyncIterator[Piece]:
            remaining = self._pieces(wanted)
            while batch := await in_thread(functools.partial(_next_batch, remaining)):
                for piece in batch:
                    yield piece

        await files.write(pieces(), compress=True)

    def close(self) -> None:
        self._store.close()

    def _pieces(self, wanted: Sequence[int]) -> Iterator[Piece]:
        for index in wanted:
            synced = self.entries[index]
            mode = 0o777 if synced["kind"] == "program" else 0o666
            size = synced["size"]
            entry = p.FileEntry(
                path=synced["path"], kind="file", size=size, mtime_ns=0, mode=mode, link=None, stamp=""
            )
            for _, offset in piece_starts([(entry, 0)]):
                length = min(p.FILE_PIECE_BYTES, size - offset)
                data = os.pread(self._store.fileno(), length, self._offsets[index] + offset)
                yield Piece(entry, offset, data, synced["content"] if offset + length == size else "")

    def _take(self, source: str, status: os.stat_result) -> tuple[str, str, int]:
        """Returns an entry's kind, content and size."""
        if stat.S_ISDIR(status.st_mode):
            return "folder", "", 0
        if stat.S_ISLNK(status.st_mode):
            return "link", os.readlink(source), 0
        total = Hash()
        with open(source, "rb") as file:
            # A file that is growing, such as a log, is taken as far as it went.
            while total.size <= status.st_size and (piece := file.read(_BATCH_BYTES)):
                total.add(piece)
                self._store.write(piece)
        kind = "program" if status.st_mode & stat.S_IXUSR else "file"
        return kind, total.digest, total.size


def _next_batch(pieces: Iterator[Piece]) -> list[Piece]:
    """Some pieces at once, since a thread for each small file would cost more than reading it."""
    batch = []
    size = 0
    while size < _BATCH_BYTES and (piece := next(pieces, None)):
        batch.append(piece)
        size += len(piece.data) + 1024
    return batch
