"""For `--standby`: the listed libraries that the script imports, in order, and the circumstances of each import."""

from __future__ import annotations

import os
import sys

from . import variables
from .debuglog import passed_over, suppress
from .frames import is_ours, is_users
from .libraries import MUST_COME_FIRST, is_listed, library_of
from .system import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any, TypedDict

    Location = tuple[str, int]
    """A file and a line."""

    class Step(TypedDict):
        """One import of a listed library, or of a part of it, with all that this imports in its turn."""

        module: str
        variables: variables.Changes
        """Since the worker's start."""
        path: list[str]
        importer: Location | None
        """The line that asked for it. None: it was preloaded."""
        callers: list[Location]
        """The lines that led there, and might decide otherwise in another attempt."""
        stamps: dict[str, str]
        """Of the files whose code had run by then."""
        has_joined: bool


_QUIET = 0.5
_MOST_PENDING = 50_000
_OF_PYTHON = ("<", os.path.dirname(os.__file__) + os.sep)
# Many packages import these under a condition, which only asks whether they are installed.
_IMPORTED_IF_INSTALLED = ("numpy", "torch")

pending: list[Step] = []
"""What the agent has yet to hear of. A worker that began with imports already done adds those here."""


class Surroundings:
    """What a library may keep from the time of its import, and a standby cannot copy from the script."""

    def __init__(self) -> None:
        self._at_first = self._look()

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        return next((name for name, value in self._look().items() if value != self._at_first[name]), None)

    @staticmethod
    def _look() -> dict[str, object]:
        folder = None
        with suppress(OSError):  # it has been removed
            folder = os.getcwd()
        return {
            "sys.stdout": id(sys.stdout),
            "sys.stderr": id(sys.stderr),
            "the CPU affinity": own_cpus(),
            "the working folder": folder,
        }


class ImportLog:
    """A finder that finds nothing."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self._surroundings = Surroundings()
        self._has_stopped = False
        self._unlisted: list[str] = []
        script = os.path.abspath(sys.argv[0])
        self._stamps = {script: stamp_of(script)}  # before Python reads it
        self._latest = now()
        self._taken = 0
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._latest = now()
        if self._has_stopped or len(pending) + len(self._unlisted) > _MOST_PENDING:
            return
        if not is_listed(name):
            self._unlisted.append(name)
            return
        try:
            self._note(name, sys._getframe())
        except Exception:  # this costs the standby a step, and must not fail the import
            passed_over()

    def take(self) -> list[tuple[int, Step]]:
        """The new steps with their numbers, once the script has paused in its imports."""
        if now() < self._latest + _QUIET:
            return []
        steps = [pending.pop(0) for _ in range(len(pending))]
        installed = [step for step in steps if (file := file_of(step["module"])) and not is_users(file)]
        numbered = list(enumerate(installed, self._taken))
        self._taken += len(installed)
        return numbered

    def _note(self, name: str, frame: FrameType) -> None:
        importer = importer_of(frame)
        if importer is None or name.endswith(".__main__") or _are_imports_altered():
            return
        if self._surroundings.change():
            self._has_stopped = True  # for good, since a later import could bring this library with it
            return
        counts = _is_the_jobs if library_of(name) in _IMPORTED_IF_INSTALLED else _is_unlisted
        callers = [_location(each) for each in _outwards(frame) if counts(each)]
        loaded, self._unlisted = self._unlisted, []
        own_files = [file for file in map(file_of, loaded) if file and is_users(file)]
        for file in [importer[0], *(file for file, _ in callers), *own_files]:
            if file not in self._stamps:
                self._stamps[file] = stamp_of(file)
        step: Step = {
            "module": name,
            "variables": variables.changes(self._variables, dict(os.environ)),
            "path": [each for each in sys.path if type(each) is str],
            "importer": importer,
            "callers": callers,
            "stamps": dict(self._stamps),
            "has_joined": has_joined(),
        }
        pending.append(step)


def note_preloaded(modules: list[str]) -> None:
    for name in filter(is_listed, modules):
        step: Step = {
            "module": name,
            "variables": {},
            "path": list(sys.path),
            "importer": None,
            "callers": [],
            "stamps": {},
            "has_joined": False,
        }
        pending.append(step)


def importer_of(frame: FrameType) -> Location | None:
    """The innermost line outside Python and the listed libraries. None while one of those is being imported."""
    importer = None
    for each in _outwards(frame):
        if each.f_code.co_name == "<module>" and _is_a_listed_librarys(each):
            return None
        if importer is None and _is_unlisted(each):
            importer = _location(each)
    return importer


def has_joined() -> bool:
    """Whether other ranks may depend on this very process."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    is_initialized = getattr(c10d, "is_initialized", None)
    if is_initialized and is_initialized():
        return True
    return "horovod.common.basics" in sys.modules or "mpi4py.MPI" in sys.modules


def own_cpus() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set()


def file_of(name: str) -> str | None:
    """That of a loaded module, read without waking a lazy one."""
    try:
        file = object.__getattribute__(sys.modules[name], "__dict__").get("__file__")
    except (KeyError, AttributeError):
        passed_over()
        return None
    return file if isinstance(file, str) and os.path.isabs(file) else None


def stamp_of(file: str) -> str:
    """Differs once the file has been edited, replaced or removed."""
    try:
        status = os.stat(file)
    except OSError:
        passed_over()
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if not is_ours(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _location(frame: FrameType) -> Location:
    return os.path.abspath(frame.f_code.co_filename), frame.f_lineno or 0


def _is_a_listed_librarys(frame: FrameType) -> bool:
    return is_listed(str(frame.f_globals.get("__name__")))


def _is_unlisted(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_pythons = file.startswith(_OF_PYTHON) and "-packages/" not in file
    return not (is_pythons or _is_a_listed_librarys(frame))


def _is_the_jobs(frame: FrameType) -> bool:
    """With `-m`, the job's own package may be an installed one."""
    package = getattr(sys.modules.get("__main__"), "__package__", None) or "__main__"
    is_of_main = library_of(str(frame.f_globals.get("__name__"))) in ("__main__", library_of(package))
    return _is_unlisted(frame) and (is_of_main or is_users(frame.f_code.co_filename))


def _are_imports_altered() -> bool:
    """Whether the script has prepared something for its imports that a standby would lack."""
    if any(name in sys.modules for name in MUST_COME_FIRST):
        return True
    for finder in sys.meta_path:
        module = getattr(finder, "__module__", "")
        file = file_of(module)
        if file and is_users(file) and module != "sitecustomize":  # a standby runs that, as any Python does
            return True
    return False
