"""Starts the probe in a worker, and takes itself off the import path and out of the environment again."""

import os
import sys

# These are written in Python and start the training process as a child, which is the one to probe.
_GO_BETWEENS = ("conda", "hatch", "mamba", "pdm", "pipenv", "poetry")


def _start_probe(here: str) -> None:
    rest = [entry for entry in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    package = sys.modules["_launch_probe"] = type(sys)("_launch_probe")
    package.__path__ = [os.path.dirname(here)]
    __import__("_launch_probe.main").main.start()


def _run_the_users_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _main() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    is_go_between = os.path.basename("".join(getattr(sys, "argv", [])[:1])) in _GO_BETWEENS
    if "LAUNCH_PROBE" in os.environ and not is_go_between:
        try:  # noqa: SIM105 - the probe imports as little as it can
            _start_probe(here)
        except Exception:
            pass  # the agent notices, and the job goes on without
    _run_the_users_own()


_main()
