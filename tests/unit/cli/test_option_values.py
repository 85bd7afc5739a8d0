"""The values that options accept and refuse."""

import argparse

import pytest

from launcher.cli import trust
from launcher.cli.commands.run import make_parser
from launcher.cli.parser import duration, rank_set, run_name
from launcher.errors import Refused


def test_every_option_that_takes_any_text_is_known_to_be_harmless_or_is_guarded():
    harmless = "resources each sync_include interface master_addr resume_if share share_from run_dir"
    free = [
        each for each in make_parser().options.values() if each.nargs != 0 and not (each.type or each.choices)
    ]
    assert {each.dest for each in free if each.option_strings[0] not in trust.CAN_RUN_CODE} == set(
        harmless.split()
    )


@pytest.mark.parametrize(
    "name", ["größe-2", "опыт", "实验1", "परीक्षण", "ทดสอบที่1", "آزمایش\u200cها", "e\u0301te\u0301"]
)
def test_a_name_may_be_in_any_script(name):
    assert run_name(name) == name


@pytest.mark.parametrize("name", ["a b", "a\u202eb", "\u0301a", "-a", "a\n", "\udcff", "я" * 41])
def test_what_is_no_name(name):
    with pytest.raises(Refused, match="not a name"):
        make_parser().parse_args([f"--name={name}"])


def test_ranks_may_overlap():
    assert rank_set("7,2-5,0,3-4,5-6") == {0, 2, 3, 4, 5, 6, 7}


def test_durations():
    texts = {"90": 90, "45s": 45, "90m": 5400, "1.5h": 5400, "1h30m": 5400, "2d": 172800, "1-02:00:05": 93605}
    assert {text: duration(text) for text in texts} == texts
    for unclear in ("", "0", "1h30", "30:00", "-5", "h", "1m2h", "nan"):
        with pytest.raises(argparse.ArgumentTypeError):
            duration(unclear)
