"""Slurm-style host ranges, such as `node[01-04,07]`."""

import itertools
import math
import re

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


class BadRange(ValueError):
    """A host range that cannot be expanded. `offset` is the index of the mistake in its text."""

    def __init__(self, offset: int, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.offset = offset
        self.problem = problem
        self.remedy = remedy


class HostPattern:
    """Knows how many names it stands for before it makes any."""

    def __init__(self, pattern: str) -> None:
        self._literals = _BRACKETS.split(pattern)[::2]
        self._brackets = [_ranges(match[1], match.start(1)) for match in _BRACKETS.finditer(pattern)]

    def count(self) -> int:
        return math.prod(sum(len(numbers) for numbers, _ in bracket) for bracket in self._brackets)

    def names(self) -> list[str]:
        choices = [
            [str(number).zfill(width) for numbers, width in bracket for number in numbers]
            for bracket in self._brackets
        ]
        return [
            "".join(itertools.chain(*zip(self._literals, (*chosen, ""), strict=True)))
            for chosen in itertools.product(*choices)
        ]


def _ranges(text: str, offset: int) -> list[tuple[range, int]]:
    ranges = []
    for part in text.rstrip().removesuffix(",").split(","):
        match = _RANGE.fullmatch(part)
        if not match:
            raise BadRange(offset, "this is not a range of numbers", "Write it like node[01-04,07].")
        low = match[1]
        high = match[2] or match[1]
        if int(low) > int(high):
            raise BadRange(offset, "this range runs backwards", f"Write {high}-{low}.")
        ranges.append((range(int(low), int(high) + 1), len(low)))
        offset += len(part) + 1
    return ranges
