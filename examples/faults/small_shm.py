"""One rank fills /dev/shm. For a container whose /dev/shm is small, as Docker's 64 MiB is."""

import mmap
import shutil
import tempfile

from setting import FAULTY, reduce

SIZE = 128 << 20
assert shutil.disk_usage("/dev/shm").total < SIZE, "/dev/shm is too large here for this fault"
for step in reduce():
    if FAULTY and step == 5:
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(SIZE)
            mmap.mmap(file.fileno(), SIZE).write(bytes(SIZE))  # culprit
