"""One rank reads from a pipe that nobody writes to."""

import os

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        os.read(os.pipe()[0], 1)  # culprit
