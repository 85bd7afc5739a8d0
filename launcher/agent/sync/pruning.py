"""Removing old copies of synced folders, for `launch prune --copies`."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import time

from launcher import protocol as p
from launcher.agent.sync.mirror import is_leased, root_of_copies
from launcher.agent.sync.tree import Tree
from launcher.common import debuglog, runtime


def prune(request: p.PruneCopies) -> p.Pruned:
    """Only folders with our own names and our lock are looked at, since --sync-dir may hold more."""
    root, result = root_of_copies(request.root), p.Pruned([], [], [])
    with debuglog.suppress(OSError):
        for home in [os.path.join(root, name) for name in sorted(os.listdir(root))]:
            if (
                re.search(r"-[0-9a-f]{8}$", home)
                and os.path.isfile(f"{home}/lock")
                and not os.path.islink(home)
            ):
                with (
                    debuglog.suppress(OSError),
                    open(runtime.hold_lock(f"{home}/lock", fcntl.LOCK_EX | fcntl.LOCK_NB)),
                ):
                    _prune_home(home, request, result)
    return result


def _prune_home(home: str, request: p.PruneCopies, result: p.Pruned) -> None:
    for name in sorted(os.listdir(home)):
        folder = os.path.join(home, name)
        if not re.fullmatch(r"[0-9]+|displaced-.+", name) or os.path.islink(folder):
            continue
        # A copy keeps its record until all that its jobs wrote has been passed on to a later one.
        tree = Tree.open(home, int(name)) if name.isdecimal() else None
        if tree and is_leased(tree):
            continue
        size, written = _measure(folder)
        if written > time.time() - request.age:
            continue
        if (tree or not name.isdecimal()) and not request.force:
            result.kept.append((folder, size))
            continue
        try:
            if not request.dry_run:
                if tree:
                    tree.retire()
                shutil.rmtree(folder)
            result.removed.append((folder, size))
        except OSError as error:
            result.errors.append(f"cannot remove {folder}: {error.strerror}")


def _measure(folder: str) -> tuple[int, float]:
    """Its bytes, and when it was last written or synced."""
    size, written = 0, 0.0
    with debuglog.suppress(OSError):
        written = os.stat(f"{folder}.json").st_mtime
    for parent, _, names in os.walk(folder):
        for status in [os.lstat(os.path.join(parent, name)) for name in [".", *names]]:
            size, written = size + status.st_size, max(written, status.st_mtime)
    return size, written
