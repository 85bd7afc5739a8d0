"""Keeping a run's small files before the next run gets its synced copy, and may write over them."""

from __future__ import annotations

import os
import shutil
import stat

from launcher.common import debuglog
from launcher.transfer.host.pieces import require_room
from launcher.transfer.host.tree import Tree

PREFIX = "results-"
_LARGEST_FILE = 1 << 20
_MOST_BYTES = 16 << 20
_MOST_FILES = 500


def folder_for(tree: Tree, run_id: str) -> str:
    return os.path.join(os.path.dirname(tree.folder), PREFIX + run_id)


def keep(tree: Tree) -> None:
    """Copies the smallest files that the copy's last run wrote, as far as there is room. Its authors must be noted."""
    if not tree.tenant:
        return
    run_id = tree.tenant["run_id"]
    own = [
        path for path, author in tree.authors.items() if author["run"] and author["run"]["run_id"] == run_id
    ]
    bytes_left = _MOST_BYTES
    for path in sorted(own, key=lambda path: tree.authors[path]["state"])[:_MOST_FILES]:
        status = tree.status(path)
        if not (status and stat.S_ISREG(status.st_mode)) or status.st_size > min(_LARGEST_FILE, bytes_left):
            continue
        bytes_left -= status.st_size
        target = os.path.join(folder_for(tree, run_id), path)
        with debuglog.suppress(OSError):
            require_room(tree.folder, status.st_size)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copy2(tree.path_of(path), f"{tree.folder}.copy")
            os.replace(f"{tree.folder}.copy", target)
