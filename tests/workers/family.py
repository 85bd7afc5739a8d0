"""A worker with every awkward kind of descendant. Prints their pids, then waits for a file named `finish`.

Arguments: `stubborn` ignores SIGTERM; `tidy` ends the descendants; `tag=NAME` waits for `finish-NAME` instead.
"""

import json
import os
import signal
import subprocess
import sys
import time

SLEEP = ["/bin/sleep", "600"]
finish = "finish" + "".join(f"-{arg[4:]}" for arg in sys.argv if arg.startswith("tag="))

stopped = subprocess.Popen(SLEEP)
stopped.send_signal(signal.SIGSTOP)
daemon = subprocess.run(
    ["/bin/sh", "-c", "/bin/sleep 600 >&2 & echo $!"], stdout=subprocess.PIPE, env={}, start_new_session=True
)
children = [subprocess.Popen(SLEEP).pid, subprocess.Popen(SLEEP, start_new_session=True).pid]
children += [stopped.pid, int(daemon.stdout)]
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"ignoring SIGTERM\n"))
print(
    json.dumps(
        {
            "rank": int(os.environ["LAUNCH_RANK"]),
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "children": children,
        }
    )
)
while not os.path.exists(finish):
    time.sleep(0.05)
for pid in children if "tidy" in sys.argv else []:
    os.kill(pid, signal.SIGKILL)
