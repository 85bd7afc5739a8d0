"""The task files of --each."""

import pytest

from launcher.errors import Refused
from launcher.spec.tasks import parse_tasks


def test_task_files():
    text = "\ufeff# c\r\n--lr 0.1 'a b' \"#\" c=#fff # why\r\n\r\n--x\u00a0''"
    assert parse_tasks(text, "f") == (("--lr", "0.1", "a b", "#", "c=#fff"), ("--x", ""))
    for bad, words in [("a\n'b", "f:2:2: no closing quotation"), ("# none", "0 tasks")]:
        with pytest.raises(Refused, match=words):
            parse_tasks(bad, "f")
