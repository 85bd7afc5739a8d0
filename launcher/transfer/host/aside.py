"""Moving files out of the way without losing them."""

from __future__ import annotations

import os
import shutil
import tempfile

from launcher.common import runtime
from launcher.transfer.host.pieces import flush_to_disk, require_room


class Attic:
    """A `displaced-` folder inside `home`, made when the first file is set aside."""

    def __init__(self, home: str) -> None:
        self.folder = ""
        self.paths: list[str] = []
        self._home = home

    def take(self, real_path: str, path: str) -> str:
        """Moves an entry here, where it keeps its `path`. Returns its new place."""
        if not self.folder:
            os.makedirs(self._home, exist_ok=True)
            self.folder = os.path.realpath(tempfile.mkdtemp(prefix="displaced-", dir=self._home))
        below = os.path.normpath(f"/{path}").lstrip("/")
        target = os.path.join(self.folder, below)
        if not _is_free(target):
            target = os.path.join(tempfile.mkdtemp(dir=self.folder), below)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.move(real_path, target, copy_function=copy_durably)
        self.paths.append(path)
        return target


def copy_durably(source: str, target: str) -> None:
    """Copies a file on one machine, with its time and mode. Leaves nothing if that fails."""
    require_room(os.path.dirname(target), os.lstat(source).st_size)
    try:
        shutil.copy2(source, target)
        flush_to_disk(target)
    except OSError:
        runtime.remove(target)
        raise


def _is_free(target: str) -> bool:
    """Whether nothing has this path, and no file or link that was set aside earlier is on the way to it."""
    existing = target
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    return existing != target and os.path.isdir(existing) and os.path.realpath(existing) == existing
