"""For `launch check`: prints the versions that a worker would get. The agent itself never imports these."""

import json
import sys
from typing import Any


def versions() -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(["torch", "cuda", "nccl", "horovod", "horovod_gloo"])
    found["errors"] = {}
    library = "torch"
    try:
        torch: Any = __import__("torch")
        found["torch"], found["cuda"] = torch.__version__, torch.version.cuda or torch.version.hip
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        library = "horovod"
        horovod: Any = __import__("horovod.torch")
        found["horovod"], found["horovod_gloo"] = horovod.__version__, horovod.torch.gloo_built()
    except Exception as error:
        if getattr(error, "name", None) != library:
            found["errors"][library] = f"{type(error).__name__}: {error}"[:300]
    return found


if __name__ == "__main__":
    del sys.path[0]
    print("\n" + json.dumps(versions()))
