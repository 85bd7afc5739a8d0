"""A location in a worker's code."""

from typing import NamedTuple


class Frame(NamedTuple):
    """One entry of a stack."""

    file: str
    line: int
    function: str
    is_users: bool = True
    """Whether it is the user's own code, and no library's."""

    @property
    def spot(self) -> tuple[str, int]:
        """The same for one line on all hosts, whose folders may differ."""
        return self.file.rpartition("/")[2], self.line


Stack = tuple[Frame, ...]
"""Innermost first."""
