"""The values that options accept and refuse."""

import argparse
import datetime

import pytest

from launcher.cli.commands.run import make_parser
from launcher.errors import Refused
from launcher.options.keywords import words_for
from launcher.options.table import BY_FLAG, OPTIONS
from launcher.options.values import age, rank_set, run_name, seconds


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


TIMES = {"45s": 45, "5m": 300, "5min": 300, "1.5h": 5400, "1h30m": 5400, "2d": 172800, "1-02:00:05": 93605}
EVERY_TIME = [option.flag for option in OPTIONS if option.metavar == "TIME"]


@pytest.mark.parametrize("flag", EVERY_TIME)
def test_every_time_takes_the_same_forms(flag):
    parse = BY_FLAG[flag].parse
    expected = TIMES | {"90": 90, "0.5": 0.5, ".5": 0.5, "1e3": 1000}
    assert {text: parse(text) for text in expected} == expected


def test_an_age_takes_those_forms_too_but_its_bare_number_is_days():
    expected = TIMES | {"7": 7 * 86400, "0": 0}
    assert {text: age(text) for text in expected} == expected


@pytest.mark.parametrize("text", ["", "1h30", "30:00", "-5", "h", "1m2h", "nan", "inf", "1e10"])
def test_what_is_no_time(text):
    with pytest.raises(argparse.ArgumentTypeError):
        seconds(text)


def test_only_the_grace_may_be_zero():
    assert make_parser().parse_args(["--grace=0s"]).grace == 0
    for flag in set(EVERY_TIME) - {"--grace"}:
        with pytest.raises(Refused, match="more than 0"):
            make_parser().parse_args([f"{flag}=0s"])


def test_python_may_give_a_time_as_a_timedelta():
    words = words_for(BY_FLAG["--time-limit"], datetime.timedelta(days=1, seconds=5))
    assert make_parser().parse_args(words).time_limit == 86405
