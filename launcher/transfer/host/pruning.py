"""Removing old copies of synced folders, for `launch prune --copies`."""

from __future__ import annotations

import fcntl
import filecmp
import os
import re
import shutil
import stat
import time

from launcher import protocol as p
from launcher.common import debuglog, runtime
from launcher.transfer.host import small_results
from launcher.transfer.host.copies import is_in_use, numbered_copies, root_of_copies
from launcher.transfer.host.tree import Tree


def prune(request: p.PruneCopies) -> p.Pruned:
    """Only folders with our own names and our lock are looked at, since --sync-dir may hold more."""
    root = root_of_copies(request.root)
    result = p.Pruned([], [], [])
    homes = []
    with debuglog.suppress(OSError):
        homes = [os.path.join(root, name) for name in sorted(os.listdir(root))]
    for home in homes:
        if re.search(r"-[0-9a-f]{8}$", home) and os.path.isfile(f"{home}/lock") and not os.path.islink(home):
            with (
                debuglog.suppress(OSError),
                open(runtime.hold_lock(f"{home}/lock", fcntl.LOCK_EX | fcntl.LOCK_NB)),
            ):
                _prune_home(home, request, result)
    return result


def _prune_home(home: str, request: p.PruneCopies, result: p.Pruned) -> None:
    copies = [folder for folder in numbered_copies(home) if not os.path.islink(folder)]
    attics = [
        os.path.join(home, name)
        for name in sorted(os.listdir(home))
        if name.startswith(("displaced-", small_results.PREFIX))
    ]
    for number, folder in enumerate([*copies, *attics]):
        if os.path.basename(folder).startswith(small_results.PREFIX):
            later = copies
        else:
            later = copies[number + 1 :]
        tree = Tree.at(folder)
        if os.path.islink(folder) or (tree and is_in_use(tree, request.live_runs)):
            continue
        size, written = _measure(folder)
        if request.age and written > time.time() - request.age:
            continue
        if not (request.force or _is_repeated_in(later, folder, tree)):
            result.kept.append((folder, size))
            continue
        try:
            if not request.dry_run:
                runtime.remove(f"{folder}.json", f"{folder}.lease")
                shutil.rmtree(folder)
            result.removed.append((folder, size))
        except OSError as error:
            result.errors.append(f"cannot remove {folder}: {error.strerror}")


def _is_repeated_in(later_copies: list[str], folder: str, tree: Tree | None) -> bool:
    """Whether each file that a job has written in this copy stands, byte for byte, in a later one."""
    tree = tree or Tree(folder, {"made": {}, "passed_on": {}})  # without a record, any file may be a job's
    later = [Tree(each, {"made": {}, "passed_on": {}}) for each in later_copies]

    def is_in(other: Tree, path: str, status: os.stat_result) -> bool:
        theirs = other.status(path)
        if theirs is None or stat.S_IFMT(theirs.st_mode) != stat.S_IFMT(status.st_mode):
            return False
        filecmp.clear_cache()
        return stat.S_ISLNK(status.st_mode) or filecmp.cmp(tree.path_of(path), other.path_of(path), False)

    with debuglog.suppress(OSError):
        return bool(later) and all(
            stat.S_ISDIR(status.st_mode) or any(is_in(other, path, status) for other in later)
            for path, status in tree.written_by_jobs()
        )
    return False


def _measure(folder: str) -> tuple[int, float]:
    """Its bytes, and when it was last written."""
    size = 0
    written = 0.0
    tree = Tree.at(folder)
    if tree and not tree.is_retired:
        written = os.stat(f"{folder}.json").st_mtime
    for parent, _, names in os.walk(folder):
        for status in [os.lstat(os.path.join(parent, name)) for name in [".", *names]]:
            size = size + status.st_size
            written = max(written, status.st_mtime)
    return size, written
