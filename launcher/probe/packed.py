"""A package's compiled modules in one file, which loads in two thirds of the time that a file for each takes.

It is never checked against the sources, so it is written only in a host's cache, where content names each folder.
"""

import _imp
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_machinery: "Any" = sys.modules["_frozen_importlib_external"]


class PackedFinder:
    """Finds the modules of the package in `folder`, here called `package`. The rest are left to the usual finders."""

    def __init__(self, package: str, folder: str, loader: "Any" = _machinery.SourceFileLoader) -> None:
        self._package, self._folder = f"{package}.", folder
        try:
            with open(_path(folder), "rb") as file:
                self._codes: dict[str, bytes] = marshal.loads(file.read())
        except (OSError, EOFError, ValueError, TypeError):
            self._codes = {}
        self._loader = loader

    def find_spec(self, name: str, *_: object) -> "Any":
        stem = name.removeprefix(self._package).replace(".", "/") if name.startswith(self._package) else ""
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if file in self._codes:
                return self._spec(name, f"{self._folder}/{file}", marshal.loads(self._codes[file]))
        return None

    def _spec(self, name: str, path: str, code: "Any") -> "Any":
        _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]  # hosts may mount one home in two places
        loader = self._loader(name, path)
        loader.get_code = lambda _: code
        spec = _machinery._bootstrap.ModuleSpec(name, loader, origin=path)
        spec.has_location, spec.cached = True, ""
        if path.endswith("/__init__.py"):
            spec.submodule_search_locations = [path.rpartition("/")[0]]
        return spec


def pack(folder: str, sources: "list[str]") -> None:
    """Writes the file for these of the folder's modules. Raises OSError."""
    codes = {
        path.removeprefix(f"{folder}/"): marshal.dumps(_machinery.SourceFileLoader("", path).get_code(""))
        for path in sources
    }
    draft = f"{_path(folder)}.{os.urandom(4).hex()}"
    with open(draft, "wb") as file:
        file.write(marshal.dumps(codes))
    os.replace(draft, _path(folder))


def is_packed(folder: str) -> bool:
    return os.path.exists(_path(folder))


def _path(folder: str) -> str:
    return f"{folder}/{_machinery.MAGIC_NUMBER.hex()}.packed"
