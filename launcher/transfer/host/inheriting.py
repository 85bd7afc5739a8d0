"""Carrying jobs' files from an older synced copy into a later one. The older copy is only read."""

from __future__ import annotations

import os
import re
import stat

from launcher.common import debuglog, runtime
from launcher.transfer.host import entries
from launcher.transfer.host.aside import copy_durably
from launcher.transfer.host.listing import link_text
from launcher.transfer.host.patterns import covers
from launcher.transfer.host.tree import Author, Tree, state_of


def copy_code(tree: Tree, older: Tree, shared: list[str]) -> None:
    """Gives a new copy what the sync has put into an older one, so that it need not be sent again."""
    for path, (kind, content, stamp) in sorted(older.made.items()):
        status = older.status(path)
        if not (status and tree.make_parents(path)):
            continue
        is_untouched = older.is_untouched(path)
        if kind == "folder" and is_untouched:
            os.makedirs(tree.path_of(path), exist_ok=True)
        elif not stat.S_ISDIR(status.st_mode):
            if not is_untouched and (
                _is_left_to_share(older, path, status, shared) or entries.writers_of([older.path_of(path)])
            ):
                continue
            if not _copy(older, path, status, tree.path_of(path)):
                continue
            if not is_untouched:
                _note_author(tree, older, path, status)
                older.passed_on[path] = state_of(status)
        tree.made[path] = [kind, content, tree.stamp(path) if is_untouched else stamp]


def inherit(tree: Tree, older: Tree, shared: list[str]) -> tuple[bool, list[str]]:
    """Offers `tree` what jobs have written in `older` since the last time.

    Each state of a file is offered once, so that an old checkpoint that a later job has deleted stays deleted.
    Returns whether all could be offered, and the paths at which `tree` has another run's later file.
    """
    written = dict(older.written_by_jobs())
    news = {path: status for path, status in written.items() if older.passed_on.get(path) != state_of(status)}
    being_written = entries.writers_of(list(map(older.path_of, news)))
    is_complete = True
    rivals = []
    for path in sorted(older.passed_on.keys() - written.keys(), reverse=True):
        _follow_deletion(tree, path, older.passed_on.pop(path))
    for path, status in news.items():
        if older.path_of(path) in being_written or _is_left_to_share(older, path, status, shared):
            is_complete = False
            continue
        if _keeps_its_own(tree, older, path, status):
            if _is_rival(tree, older, path, status):
                rivals.append(older.path_of(path))
        elif not _adopt(tree, older, path, status):
            is_complete = False
            continue
        older.passed_on[path] = state_of(status)
    return is_complete, rivals


def set_aside_foreign_environments(tree: Tree) -> None:
    """An earlier release copied environments along, and their scripts still lead into the copy that they came from."""
    for parent, folders, _ in os.walk(tree.folder):
        for name in [name for name in folders if entries.is_environment(os.path.join(parent, name))]:
            folders.remove(name)
            path = os.path.relpath(os.path.join(parent, name), tree.folder)
            with (
                debuglog.suppress(FileNotFoundError),
                open(tree.path_of(f"{path}/bin/activate"), "rb") as file,
            ):
                made_in = re.search(
                    rf"-[0-9a-f]{{8}}/(\d+)/{re.escape(path)}", os.fsdecode(file.read(1 << 16))
                )
                if made_in and made_in[1] != os.path.basename(tree.folder):
                    tree.displace(path)


def _is_left_to_share(older: Tree, path: str, status: os.stat_result, shared: list[str]) -> bool:
    """Whether both its writer and the new run have --share for it, which knows better what belongs together."""
    run = older.author_of(path, status)["run"]
    return run is not None and covers(run["shared"], path) and covers(shared, path)


def _follow_deletion(tree: Tree, path: str, passed: list[int]) -> None:
    """Removes the copy of a file that its own job has deleted since, unless another job has changed that copy."""
    ours = tree.status(path)
    if ours and state_of(ours) == passed and not tree.is_untouched(path):
        with debuglog.suppress(OSError):  # a folder that is not empty
            if stat.S_ISDIR(ours.st_mode):
                os.rmdir(tree.path_of(path))
            else:
                os.unlink(tree.path_of(path))


def _keeps_its_own(tree: Tree, older: Tree, path: str, theirs: os.stat_result) -> bool:
    ours = tree.status(path)
    if not tree.make_parents(path):
        return True
    if ours is None:
        return False
    # A job's version of a synced file counts only until the file changes on the launcher's side.
    is_edited = path in tree.made and tree.made[path][:2] != older.made.get(path, [])[:2]
    if is_edited or stat.S_ISDIR(ours.st_mode):
        return True
    # Overlapping runs have both written it. The copies are on one disk, so their times come from one clock.
    return not _is_expendable(tree, older, path, ours) and ours.st_mtime_ns >= theirs.st_mtime_ns


def _is_expendable(tree: Tree, older: Tree, path: str, ours: os.stat_result) -> bool:
    """Whether our file is the synced one, or one that `older` has passed on and then replaced."""
    return tree.is_untouched(path) or state_of(ours) == older.passed_on.get(path)


def _is_rival(tree: Tree, older: Tree, path: str, theirs: os.stat_result) -> bool:
    ours = tree.status(path)
    if ours is None or stat.S_ISDIR(theirs.st_mode) or state_of(ours) == state_of(theirs):
        return False
    our_run = tree.author_of(path, ours)["run"]
    their_run = older.author_of(path, theirs)["run"]
    return our_run is None or our_run != their_run


def _adopt(tree: Tree, older: Tree, path: str, theirs: os.stat_result) -> bool:
    """Returns False if the file changed while it was being copied."""
    copy = f"{tree.folder}.copy"
    is_folder = stat.S_ISDIR(theirs.st_mode)
    if not is_folder and not _copy(older, path, theirs, copy):
        return False
    if ours := tree.status(path):
        if _is_expendable(tree, older, path, ours):
            os.unlink(tree.path_of(path))
        else:
            tree.displace(path)
    if is_folder:
        os.mkdir(tree.path_of(path))
    else:
        os.rename(copy, tree.path_of(path))
        _note_author(tree, older, path, theirs)
    return True


def _copy(older: Tree, path: str, status: os.stat_result, target: str) -> bool:
    """A real copy, since with a hard link, a job that writes in place would overwrite the other job's result."""
    source = older.path_of(path)
    runtime.remove(target)
    with debuglog.suppress(FileNotFoundError):  # its job is still at work
        if stat.S_ISLNK(status.st_mode):
            os.symlink(link_text(source, older.folder), target)
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        else:
            copy_durably(source, target)
        if state_of(os.lstat(source)) == state_of(status):
            return True
    runtime.remove(target)
    return False


def _note_author(tree: Tree, older: Tree, path: str, theirs: os.stat_result) -> None:
    state = state_of(os.lstat(tree.path_of(path)))
    run = older.author_of(path, theirs)["run"]
    tree.authors[path] = Author(state=state, run=run, arrived=len(tree.tenants) + 1)
