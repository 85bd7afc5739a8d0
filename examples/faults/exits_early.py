"""One rank runs out of data and exits with 0."""

import sys

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        sys.exit(0)  # culprit
