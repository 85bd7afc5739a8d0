"""Tables and bars in plain text."""

import pytest

from launcher.render.table import bar, clip, table, width_of


def test_columns_line_up_after_wide_and_combining_characters():
    assert table(["name", "n"], [["宽宽宽", 1], ["e\u0301", 2]]) == [
        "name    n",
        "宽宽宽  1",
        "e\u0301       2",
    ]


def test_an_empty_column_is_left_out_and_a_zero_is_kept():
    rows = [[None, "", 0, None], [None, None, 0, "x"]]
    assert table(["a", "b", "c", "d"], rows) == ["c  d", "0  -", "0  x"]


def test_a_row_takes_one_line_unless_it_is_folded():
    rows = [["a", "one two three four\n" + "宽" * 7]]
    assert table(["h", "text"], rows)[1:] == ["a  one two three four " + "宽" * 7]
    assert table(["h", "text"], rows, fold_at=14)[1:] == [
        "a  one two",
        "   three four",
        "   " + "宽" * 5,
        "   宽宽",
    ]


@pytest.mark.parametrize(("width", "clipped"), [(8, "宽宽宽宽"), (7, "宽宽..."), (6, "宽...")])
def test_clipping_never_splits_a_wide_character(width, clipped):
    assert clip("宽宽宽宽", width) == clipped
    assert width_of(clipped) <= width


@pytest.mark.parametrize(("share", "drawn"), [(-0.5, "...."), (0.5, "##.."), (1.5, "####")])
def test_a_bar_keeps_its_width(share, drawn):
    assert bar(share, 4) == drawn
