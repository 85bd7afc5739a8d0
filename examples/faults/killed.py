"""One rank is killed, but not for lack of memory."""

import os
import signal

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        os.kill(os.getpid(), signal.SIGKILL)  # culprit
