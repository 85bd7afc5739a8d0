"""One rank takes 2 GiB of memory. For a container or a batch job that allows less."""

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        hoard = b"x" * (2 << 30)  # culprit
