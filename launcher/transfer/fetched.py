"""Which files on this machine `launch fetch` has brought, so that `--sync` does not take them for the user's edits."""

import json
import os
from collections.abc import Iterable

from launcher.common import debuglog, runtime
from launcher.transfer.host.pieces import replace_durably


class FetchedFiles:
    """A file counts as fetched until its size or time changes. All of this blocks."""

    def __init__(self, state_folder: str) -> None:
        self._path = os.path.join(state_folder, "fetched.json")
        self._files = self._read()

    def yields_to(self, path: str, status: os.stat_result) -> float | None:
        """For a fetched file: runs that started at this time or later may have a newer version."""
        size, mtime, started = self._files.get(path, (None, None, None))
        if (size, mtime) == (status.st_size, status.st_mtime_ns):
            return started
        return None

    def add(self, paths: Iterable[str], yields_to: float) -> None:
        """Raises OSError."""
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        with open(runtime.hold_lock(f"{self._path}.lock")):
            self._files = {path: each for path, each in self._read().items() if os.path.lexists(path)}
            for path in paths:
                status = os.lstat(path)
                folder, name = os.path.split(path)
                real = os.path.join(os.path.realpath(folder), name)
                self._files[real] = status.st_size, status.st_mtime_ns, yields_to
            replace_durably(self._path, json.dumps({"format": 1, "files": self._files}).encode())

    def _read(self) -> dict[str, tuple[int, int, float]]:
        with debuglog.suppress(OSError, ValueError, KeyError, TypeError), open(self._path, "rb") as file:
            return {
                path: (size, mtime, since) for path, (size, mtime, since) in json.load(file)["files"].items()
            }
        return {}
