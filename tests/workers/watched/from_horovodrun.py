"""`from_horovodrun.py PORT SCRIPT` runs a script that wants torch's variables, where there are only Horovod's."""

import os
import runpy
import sys

port, script = sys.argv[1:]
for ours, theirs in {"RANK": "RANK", "LOCAL_RANK": "LOCAL_RANK", "WORLD_SIZE": "SIZE"}.items():
    os.environ[ours] = os.environ[f"HOROVOD_{theirs}"]
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
sys.argv = [script]
sys.path.insert(0, os.path.dirname(script))
runpy.run_path(script, run_name="__main__")
