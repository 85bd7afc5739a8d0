"""Which files `launch fetch` finds on one host, and which run wrote each."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from launcher import protocol as p
from launcher.common import debuglog
from launcher.transfer.host import entries, small_results
from launcher.transfer.host.listing import link_text
from launcher.transfer.host.patterns import covers
from launcher.transfer.host.tree import Tree


def list_results(folder: str, request: p.ListResults) -> p.Results:
    """A path that is named is followed if it is a link. Links below it are listed as links."""
    tree = Tree.at(folder)
    found: dict[str, p.ResultFile] = {}
    missing = []
    for asked in request.paths or ["."]:
        tops = [top for top in entries.matches_of(asked, folder) if os.path.exists(os.path.join(folder, top))]
        if not tops:
            missing.append(asked)
        for top in tops:
            real = os.path.realpath(os.path.join(folder, top))
            is_outside = os.path.isabs(top) or top.startswith("..")
            if is_outside:
                name = os.path.basename(os.path.normpath(os.path.join(folder, top)))
            else:
                name = top
            for entry, entry_name in _walk(folder, real, name):
                writer = _writer_of(entry, tree, request)
                if request.paths or writer in ("this", "later"):
                    found[entry_name] = p.ResultFile(
                        entry=entry, name=entry_name, writer=writer, is_open=False
                    )
                if len(found) > p.MOST_FILES:
                    raise OSError(f"{asked} holds more than {p.MOST_FILES:,} files")
    if tree:
        for entry, name in _kept_elsewhere(folder, tree, request.run_id):
            askers = [each for each in request.paths if covers([each], name)]
            if (askers or not request.paths) and (name not in found or found[name]["writer"] != "this"):
                found[name] = p.ResultFile(entry=entry, name=name, writer="this", is_open=False)
                missing = [each for each in missing if each not in askers]
    being_written = entries.writers_of([each["entry"]["path"] for each in found.values()])
    for each in found.values():
        each["is_open"] = each["entry"]["kind"] == "file" and each["entry"]["path"] in being_written
    return p.Results(list(found.values()), missing)


def _kept_elsewhere(folder: str, tree: Tree, run_id: str) -> Iterator[tuple[p.FileEntry, str]]:
    """A run's files that were set aside, or kept before the next run got its copy."""
    for path, real in [(".", small_results.folder_for(tree, run_id)), *tree.set_aside_from(run_id)]:
        with debuglog.suppress(FileNotFoundError):
            yield from _walk(folder, real, path)


def _walk(folder: str, real: str, name: str) -> Iterator[tuple[p.FileEntry, str]]:
    status = os.lstat(real)
    if not stat.S_ISDIR(status.st_mode):
        link = None
        if stat.S_ISLNK(status.st_mode):
            link = link_text(real, folder)
        if entry := entries.entry_of(real, real, status, link):
            yield entry, name
        return
    for child in sorted(os.listdir(real)):
        below = os.path.join(real, child)
        if not (entries.is_never_output(child) or entries.is_environment(below)):
            with debuglog.suppress(FileNotFoundError):  # as an old checkpoint that has just been removed
                yield from _walk(folder, below, os.path.normpath(os.path.join(name, child)))


def _writer_of(entry: p.FileEntry, tree: Tree | None, request: p.ListResults) -> str:
    if tree and entries.is_inside(entry["path"], tree.folder):
        path = os.path.relpath(entry["path"], tree.folder)
        if writer := tree.writer_as_seen_by(request.run_id, path):
            return writer
    written = entry["mtime_ns"] / 1e9
    if written < request.since:
        return "earlier"
    if request.until is None or written < request.until:
        return "this"
    return "later"
