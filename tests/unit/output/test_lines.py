"""Splitting a worker's output into lines."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.output.lines import LineAssembler


@given(st.lists(st.text("ab\n\r", max_size=6).map(str.encode)))
def test_lines_do_not_depend_on_how_the_bytes_were_split(chunks):
    def assemble(pieces):
        assembler = LineAssembler()
        return b"".join(map(assembler.feed, pieces)) + assembler.finish()

    assert assemble(chunks) == assemble([b"".join(chunks)])
