"""One rank is in C code that never lets go of the GIL."""

import re

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        re.match(r"(a+)+b", "a" * 64)  # culprit
