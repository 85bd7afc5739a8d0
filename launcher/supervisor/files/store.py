"""The launcher's own copy of what `--share` names: always a whole one, even while the next arrives."""

import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import AsyncIterator, Sequence

from launcher import protocol as p
from launcher.common import runtime
from launcher.common.threads import in_thread
from launcher.record.folder import FORMAT, RunFolder, private
from launcher.supervisor.files.remote import Piece, Reader, places

_INDEX = "index.json"


class Store:
    """Files are kept under a digest of their path and stamp, and an index that is replaced at one stroke names them."""

    def __init__(self, run: RunFolder) -> None:
        self._folder = RunFolder(run.file("launch-share"))

    @property
    def path(self) -> str:
        return self._folder.path

    def files(self) -> list[p.FileEntry]:
        """Those of the latest whole copy. Blocks."""
        return list((self._folder.read(_INDEX) or {}).get("files", []))

    async def take(self, files: Sequence[p.FileEntry], read: Reader) -> bool:
        """Makes these the copy. Returns False, and keeps the earlier copy, if one changed meanwhile. Raises OSError."""
        lacking = await in_thread(lambda: self._make_room(files))
        is_whole = True
        async for piece in read([(entry, 0) for entry in lacking]):
            is_whole &= not piece.error
            await in_thread(functools.partial(self._write, piece))
        if is_whole:
            await in_thread(lambda: self._commit(files))
        return is_whole

    async def read(self, files: Sequence[tuple[p.FileEntry, int]]) -> AsyncIterator[Piece]:
        for entry, offset in places(files):
            yield await in_thread(functools.partial(self._piece, entry, offset))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _make_room(self, files: Sequence[p.FileEntry]) -> list[p.FileEntry]:
        """Removes what earlier tries left. Returns the files that are not here yet."""
        os.makedirs(self.path, 0o700, exist_ok=True)
        self._keep_only([*self.files(), *files])
        return [each for each in files if each["link"] is None and not os.path.exists(self._path_of(each))]

    def _write(self, piece: Piece) -> None:
        path = self._path_of(piece.entry)
        with open(f"{path}.part", "ab" if piece.offset else "wb", opener=private) as file:
            file.write(piece.data)
        if piece.is_last:
            os.rename(f"{path}.part", path)

    def _commit(self, files: Sequence[p.FileEntry]) -> None:
        self._folder.write(_INDEX, json.dumps({"format": FORMAT, "files": files}).encode())
        self._keep_only(files)

    def _keep_only(self, files: Sequence[p.FileEntry]) -> None:
        kept = set(map(self._path_of, files))
        ours = [name for name in os.listdir(self.path) if re.fullmatch(r"[0-9a-f]{32}(\.part)?", name)]
        runtime.remove(*(set(map(self._folder.file, ours)) - kept))

    def _piece(self, entry: p.FileEntry, offset: int) -> Piece:
        if entry["link"] is not None:
            return Piece(entry, 0, b"")
        with open(self._path_of(entry), "rb") as file:
            return Piece(entry, offset, os.pread(file.fileno(), p.FILE_PIECE_BYTES, offset))

    def _path_of(self, entry: p.FileEntry) -> str:
        named = json.dumps([entry["path"], *p.stamp_of(entry)]).encode()
        return self._folder.file(hashlib.sha256(named).hexdigest()[:32])
