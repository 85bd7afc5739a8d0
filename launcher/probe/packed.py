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
                self._places: dict[str, int] = marshal.loads(file.read(int.from_bytes(file.read(4), "big")))
                # In one piece, which goes back to the system when it is freed.
                self._codes = memoryview(file.read())
            if len(self._codes) != self._places.pop("end"):
                raise EOFError
        except (OSError, EOFError, ValueError, TypeError):
            self._places = {}
        self._loader = loader

    def find_spec(self, name: str, *_: object) -> "Any":
        stem = name.removeprefix(self._package).replace(".", "/") if name.startswith(self._package) else ""
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if file in self._places:
                code = marshal.loads(self._codes[self._places[file] :])
                return self._spec(name, f"{self._folder}/{file}", code)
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
    places, codes = {}, bytearray()
    for path in sources:
        places[path.removeprefix(f"{folder}/")] = len(codes)
        codes += marshal.dumps(_machinery.SourceFileLoader("", path).get_code(""))
    index = marshal.dumps({**places, "end": len(codes)})
    draft = f"{_path(folder)}.{os.urandom(4).hex()}"
    with open(draft, "wb") as file:
        file.writelines([len(index).to_bytes(4, "big"), index, codes])
    os.replace(draft, _path(folder))


def dismiss() -> bool:
    """Removes the finders, and so frees their memory. Returns whether there was one."""
    before = len(sys.meta_path)
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, PackedFinder)]
    return len(sys.meta_path) < before


def is_packed(folder: str) -> bool:
    return os.path.exists(_path(folder))


def _path(folder: str) -> str:
    return f"{folder}/{_machinery.MAGIC_NUMBER.hex()}.packed"
