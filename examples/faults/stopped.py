"""One rank is stopped, as by a debugger or a scheduler."""

import os
import signal

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        os.kill(os.getpid(), signal.SIGSTOP)  # culprit
