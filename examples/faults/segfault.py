"""One rank crashes in native code."""

import ctypes

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        ctypes.string_at(0)  # culprit
