"""One line of a resource file to tokens.

Lines of the usual kinds are read here, and give the same tokens as in `grammar`. That is loaded only for the others:
pyparsing takes a tenth of a launch to import, and twenty times as long for each line.
"""

import functools
import re
from typing import NamedTuple

_PLAIN_START = re.compile(r"(?P<user>[\w.-]+@)?(?P<host>(?:[\w.-]|\[[0-9,-]+\])+)(?P<rest>(?:[: ].*)?)$")
_IDS = r"([0-9]+)(?:-([0-9]+))?"
_SETTING = r"([a-z]+)=([\w./~-]+)"
_PLAIN_REST = re.compile(rf"(?P<gpus>(?::{_IDS}(?:,{_IDS})*)?)(?P<settings>(?: +{_SETTING})*)(?: +#.*| *)")


class Token(NamedTuple):
    kind: str
    offset: int
    parts: tuple[str, ...]


def tokenize(line: str) -> list[Token]:
    """Every line parses: what does not fit comes back as one last token of the kind `junk`."""
    tokens = _tokenize_start(line)
    if tokens and tokens[-1].kind == "rest":
        _, offset, (rest,) = tokens.pop()
        tokens += [Token(t.kind, offset + t.offset, t.parts) for t in _tokenize_rest(rest)]
    # In pyparsing, an alternative is handed the offset before the spaces that it skips.
    return [Token(t.kind, len(line) - len(line[t.offset :].lstrip()), t.parts) for t in tokens]


def _tokenize_start(line: str) -> list[Token]:
    if plain := _PLAIN_START.match(line):
        parts = plain.groupdict().items()
        return [Token(kind, plain.start(kind), (text,)) for kind, text in parts if text is not None]
    from launcher.spec.grammar import parse_start

    return parse_start(line)


@functools.lru_cache(64)
def _tokenize_rest(text: str) -> tuple[Token, ...]:
    if not (plain := _PLAIN_REST.fullmatch(text)):
        from launcher.spec.grammar import parse_rest

        return tuple(parse_rest(text))

    def each(kind: str, pattern: str, part: str) -> list[Token]:
        found = re.compile(pattern).finditer(text, *plain.span(part))
        return [Token(kind, one.start(), tuple(filter(None, one.groups()))) for one in found]

    return (
        *each("colon", "(:)", "gpus"),
        *each("indices", _IDS, "gpus"),
        *each("setting", _SETTING, "settings"),
    )
