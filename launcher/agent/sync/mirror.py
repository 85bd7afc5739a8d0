"""The host's side of --sync: numbered copies of one working folder.

The newest copy is updated in place while no job holds its lease. Otherwise the next number is used, and what jobs
wrote is copied over. So a running job's code never changes, and the next job finds the last one's files.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import zlib
from collections.abc import Callable, Iterator

from launcher import protocol as p
from launcher.agent.sync.tree import Tree
from launcher.common import debuglog, runtime

_PATIENCE = 1000  # longer than the launcher waits for a setup command


def receive(
    request: p.Sync, read: Callable[[], tuple[p.Message, bytes]], answer: Callable[[p.Message], None]
) -> None:
    def contents() -> Iterator[bytes]:
        while True:
            signal.alarm(_PATIENCE)
            message, payload = read()
            if not isinstance(message, p.Chunk):
                return
            yield zlib.decompress(payload)

    incoming = None
    try:
        home = _home(request)
        with open(runtime.hold_lock(os.path.join(home, "lock"))):
            tree, older = _choose(home, request.entries)
            wanted = tree.lacking(request.entries)
            answer(p.Wanted(wanted))
            incoming = contents()
            staging = os.path.join(home, "incoming")
            try:
                staged = _stage([request.entries[index] for index in wanted], incoming, staging)
                tree.update(request.entries, staged)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            signal.alarm(0)  # a job's files may take long to copy
            for other in older:
                _inherit(tree, other)
            runtime.hold_lock(tree.lease, fcntl.LOCK_SH)
        answer(p.Synced(tree.folder, tree.lease, tree.kept[:100], tree.displaced[:100], tree.attic))
    except OSError as error:
        for _ in incoming or ():
            pass
        return answer(p.Synced(error=str(error)))
    signal.alarm(_PATIENCE)
    read()  # until the job's own agent has taken a lease


def _home(request: p.Sync) -> str:
    return runtime.private_dir(os.path.join(root_of_copies(request.root), request.name))


def root_of_copies(chosen: str | None) -> str:
    data = os.environ.get("XDG_DATA_HOME", "")
    usual = os.path.join(data if os.path.isabs(data) else "~/.local/share", "launcher", "sync")
    return os.path.expanduser(chosen or usual)


def _choose(home: str, entries: list[p.SyncEntry]) -> tuple[Tree, list[Tree]]:
    """The copy to use, and the older ones whose jobs may have written more since the last time."""
    numbers = sorted(int(name) for name in os.listdir(home) if name.isdecimal())
    trees = [tree for number in numbers if (tree := Tree.open(home, number))]
    if trees and (trees[-1].matches(entries) or not is_leased(trees[-1])):
        return trees[-1], trees[:-1]
    tree = Tree.create(home, max(numbers, default=0) + 1)
    if trees:
        tree.copy_code_of(trees[-1])
    return tree, trees


def _inherit(tree: Tree, older: Tree) -> None:
    finished = not is_leased(older)  # asked first: after that, nothing more is written there
    tree.inherit_from(older)
    if finished:
        older.retire()


def is_leased(tree: Tree) -> bool:
    with open(tree.lease, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            debuglog.passed_over()
            return True
    return False


def _stage(entries: list[p.SyncEntry], contents: Iterator[bytes], folder: str) -> dict[str, str]:
    """Everything arrives before anything is changed, so a broken connection leaves the copy as it was."""
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder)
    staged, chunk = {}, memoryview(b"")
    for number, entry in enumerate(entries):
        path = staged[entry["path"]] = os.path.join(folder, str(number))
        mode, left = 0o777 if entry["kind"] == "program" else 0o666, entry["size"]
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            while left:
                chunk = chunk or memoryview(next(contents))
                written = file.write(chunk[:left])
                chunk, left = chunk[written:], left - written
    with debuglog.suppress(StopIteration):
        next(contents)  # the Commit
    return staged
