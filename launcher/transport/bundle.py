"""The code that travels to a host: the agent, the probe, and the libraries that they need."""

import functools
import importlib.util
import marshal
import os
import zlib

from launcher.errors import LaunchError

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HOST_SIDE = (
    *(
        f"agent{part}"
        for part in (
            "",
            "/callers",
            "/devices",
            "/inspect",
            "/network",
            "/processes",
            "/workers",
        )
    ),
    *("common", "probe", "probe/pytorch", "probe/site", "protocol", "transfer/host"),
)


@functools.cache
def _files() -> dict[str, bytes]:
    paths = {"pynvml.py": _origin("pynvml")}
    folders = {f"launcher/{name}": os.path.join(_PACKAGE, name) for name in _HOST_SIDE}
    folders["fallback/psutil"] = os.path.dirname(_origin("psutil"))
    folders["pickling/cloudpickle"] = os.path.dirname(_origin("cloudpickle"))
    for target, folder in folders.items():
        names = sorted(name for name in os.listdir(folder) if name.endswith((".py", ".so")))
        paths.update({f"{target}/{name}": os.path.join(folder, name) for name in names})
    packages = {"launcher/__init__.py": b"", "launcher/transfer/__init__.py": b""}
    return packages | {name: _read(path) for name, path in paths.items()}


@functools.cache
def digest() -> str:
    """Python's own hash for cached code. hashlib would load OpenSSL, a seventh of the launcher's memory."""
    named = (f"{name} {len(content)} ".encode() + content for name, content in _files().items())
    return importlib.util.source_hash(b"".join(named)).hex()


@functools.cache
def packed() -> bytes:
    data = zlib.compress(marshal.dumps(_files(), 4), 1)
    digest()
    _files.cache_clear()  # both results are kept, so the files need not be
    return len(data).to_bytes(4, "big") + data


@functools.cache
def first_stage() -> str:
    return _read(os.path.join(_PACKAGE, "transport", "stage0.py")).decode()


def _origin(module: str) -> str:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise LaunchError(
            f"{module} is missing from the launcher's environment\n  Install the launcher again."
        )
    return spec.origin


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
