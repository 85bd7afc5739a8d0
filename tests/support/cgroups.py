"""A limit on the memory of one sandbox's launches."""

import contextlib
import os

import pytest

from support import need_root


@contextlib.contextmanager
def memory_limit(box, size):
    need_root()
    unified = os.path.exists("/sys/fs/cgroup/cgroup.controllers")
    group = f"/sys/fs/cgroup{'' if unified else '/memory'}/launch-test-{box.root.name}"
    try:
        os.mkdir(group)
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        limit = f"{group}/{'memory.max' if unified else 'memory.limit_in_bytes'}"
        if not os.path.exists(limit):
            pytest.skip("the memory controller is not enabled")
        enter = f'echo {size} > {limit}; echo 0 > {group}/memory.swap.max; echo $$ > {group}/cgroup.procs && exec "$@"'
        box.prefix = ["sh", "-c", enter, "-"]
        yield
    finally:
        box.prefix = []
        box.assert_tidy()
        os.rmdir(group)
