"""One rank raises, and the others lose their connection to it."""

from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        raise ValueError("a bad batch")  # culprit
