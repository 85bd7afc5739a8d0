"""Start and look after distributed PyTorch and Horovod training. See docs/python-api.md."""

from launcher.errors import LaunchError, Refused, RunFailed
from launcher.version import __version__ as __version__

__all__ = ["LaunchError", "Plan", "Refused", "RunFailed", "Worker", "plan", "run"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launcher.api import plan, run
    from launcher.planning.model import Plan, Worker
else:

    def __getattr__(name):
        """The command line starts faster without what only the API needs."""
        if name not in __all__:
            raise AttributeError(f"module 'launcher' has no attribute {name!r}")
        from launcher import api
        from launcher.planning import model

        return getattr(model if name in ("Plan", "Worker") else api, name)
