"""Which entries of the working folder travel, and which are left out."""

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from launcher import wording
from launcher.common import debuglog
from launcher.errors import Refused
from launcher.transfer.host import entries

MOST_BYTES = 512 << 20
MOST_ENTRIES = 50_000

IgnoreRules = list[tuple[Path, GitIgnoreSpec]]
"""Each ignore file with its folder, the outermost first."""


@dataclass
class Selection:
    """The entries of the working folder that `--sync` sends, and those that it leaves out."""

    root: Path
    entries: dict[str, os.stat_result] = field(default_factory=dict)
    """Files, links and folders by relative path, each folder before its content."""
    ignored: list[str] = field(default_factory=list)
    environments: list[str] = field(default_factory=list)
    outward_links: list[str] = field(default_factory=list)

    @property
    def file_sizes(self) -> dict[str, int]:
        return {path: each.st_size for path, each in self.entries.items() if not stat.S_ISDIR(each.st_mode)}

    def ignored_as(self, path: str) -> str:
        """The file or folder that was passed over, if this normalised path is or lies in one."""
        return _enclosing(path, self.ignored + self.environments)

    def why_left_out(self, path: str) -> str:
        """`ignored`, `link` or `outside`, for a normalised path that the copy lacks; else empty."""
        if os.path.isabs(path) or _enclosing(path, [".."]):
            return "outside"
        if self.ignored_as(path):
            return "ignored"
        if _enclosing(path, self.outward_links):
            return "link"
        return ""

    def describe(self) -> str:
        sizes = self.file_sizes
        lines = [f"sync: {wording.count(len(sizes), 'file')} ({wording.size(sum(sizes.values()))})"]
        if self.ignored:
            lines.append(f"left out by .gitignore: {wording.some(self.ignored, 8)} (see --sync-include)")
        if self.environments:
            lines.append(f"left out as Python environments: {wording.some(self.environments)}")
        if self.outward_links:
            lines.append(f"copied as links, without their targets: {wording.some(self.outward_links)}")
        return "\n  ".join(lines)


def select(folder: str, includes: Sequence[str], never: Sequence[str]) -> Selection:
    """`never` names folders of the launcher's own that may lie inside."""
    root = Path(folder).resolve()
    if Path(os.path.expanduser("~")).resolve().is_relative_to(root):
        raise Refused(
            f"--sync would copy your whole home folder, including your keys, from {root}\n"
            "  Change to the project's folder."
        )
    walk = _Walk(root, includes, {Path(path).resolve() for path in never})
    try:
        walk.visit(root, _outer_rules(root), ignored=False, forced=root in walk.forced)
    except OSError as error:
        raise unreadable(error) from None
    _check_size(walk.selection)
    return walk.selection


def unreadable(error: OSError) -> Refused:
    return Refused(f"--sync cannot read {error.filename}: {error.strerror}\n  List it in .gitignore.")


class _Walk:
    """Goes through the working folder, and fills a `Selection`."""

    def __init__(self, root: Path, includes: Sequence[str], never: set[Path]) -> None:
        self.selection = Selection(root)
        self.forced = {path for pattern in includes for path in _matches(root, pattern)}
        self._on_the_way = {parent for path in self.forced for parent in path.parents}
        self._never = never

    def visit(self, folder: Path, rules: IgnoreRules, ignored: bool, forced: bool) -> None:
        found = self.selection
        rules = [*rules, *_rules_in(folder / ".gitignore", folder)]
        for path in sorted(folder.iterdir()):
            if entries.is_never_output(path.name) or path in self._never:
                continue
            status = path.lstat()
            name = str(path.relative_to(found.root))
            is_folder = stat.S_ISDIR(status.st_mode)
            wanted = forced or path in self.forced
            if not (is_folder or stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                continue
            is_environment = is_folder and entries.is_environment(str(path))
            unwanted = not wanted and (ignored or is_environment or _is_ignored(path, is_folder, rules))
            if unwanted and path not in self._on_the_way:
                left_out = found.environments if is_environment else found.ignored
                left_out.append(_with_slash(name, is_folder))
                continue
            found.entries[name] = status
            if len(found.entries) > MOST_ENTRIES:
                raise _too_much(f"more than {MOST_ENTRIES:,} files", dict.fromkeys(found.entries, 1))
            if is_folder:
                self.visit(path, rules, unwanted, wanted)
            elif stat.S_ISLNK(status.st_mode) and _leads_out(path, found.root):
                found.outward_links.append(name)


def _enclosing(path: str, names: Sequence[str]) -> str:
    return next((name for name in names if entries.is_inside(path, name)), "")


def _leads_out(link: Path, root: Path) -> bool:
    return os.path.isabs(os.readlink(link)) or not Path(os.path.realpath(link)).is_relative_to(root)


def _matches(root: Path, pattern: str) -> list[Path]:
    inside = os.path.relpath(root / pattern, root)
    if not pattern or inside.split("/")[0] == "..":
        raise Refused(f"--sync-include {pattern!r} is not inside {root}\n  Only this folder is copied.")
    try:
        if os.path.lexists(root / inside):
            found = [root / inside]
        else:
            found = list(root.glob(inside))
    except (ValueError, OSError):
        debuglog.passed_over()
        found = []
    found = [path for path in found if path.parent.resolve() == path.parent]
    if not found:
        remedy = "Give a path or a pattern such as 'data/*.csv' or '**/*.pt'. Links are not followed."
        raise Refused(f"--sync-include {pattern} matches nothing\n  {remedy}")
    return found


def _outer_rules(root: Path) -> IgnoreRules:
    """The working folder may lie deep inside a repository."""
    top = next((folder for folder in (root, *root.parents) if os.path.lexists(folder / ".git")), root)
    between = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    files = [(top / ".git/info/exclude", top), *((folder / ".gitignore", folder) for folder in between)]
    rules = [rule for file, folder in files for rule in _rules_in(file, folder)]
    # A folder that is ignored as a whole is no part of that repository.
    if root != top and _is_ignored(root, True, rules):
        return []
    return rules


def _rules_in(file: Path, folder: Path) -> IgnoreRules:
    if not file.is_file():
        return []
    lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """git passes over a line that it cannot read."""
    try:
        GitIgnoreSpec.from_lines([line])
    except Exception:
        debuglog.passed_over()
        return False
    return True


def _is_ignored(path: Path, is_folder: bool, rules: IgnoreRules) -> bool:
    for folder, spec in reversed(rules):
        if path != folder and path.is_relative_to(folder):
            verdict = spec.check_file(_with_slash(str(path.relative_to(folder)), is_folder)).include
            if verdict is not None:
                return bool(verdict)
    return False


def _check_size(selection: Selection) -> None:
    sizes = selection.file_sizes
    if (total := sum(sizes.values())) > MOST_BYTES:
        raise _too_much(f"{wording.size(total)}, and its limit is {wording.size(MOST_BYTES)}", sizes)


def _too_much(amount: str, weights: dict[str, int]) -> Refused:
    tops: dict[str, int] = {}
    for path, weight in weights.items():
        top = "".join(path.partition("/")[:2])
        tops[top] = tops.get(top, 0) + weight
    heaviest = sorted(tops, key=lambda top: -tops[top])
    most = ", ".join(top for top in heaviest[:3] if tops[top] * 10 >= tops[heaviest[0]])
    remedy = "List data and checkpoints in .gitignore, and copy them once by other means, such as rsync."
    return Refused(f"--sync would copy {amount}; most of it is in {most}\n  {remedy}")


def _with_slash(name: str, is_folder: bool) -> str:
    """Marks a folder's name, as .gitignore does."""
    if is_folder:
        return f"{name}/"
    return name
