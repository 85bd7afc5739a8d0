"""One rank computes for ever."""

import itertools

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        any(n < 0 for n in itertools.count())  # culprit
