"""The syntax of one line of a resource file. What the tokens may hold is checked in `resources`."""

import functools
from typing import NamedTuple

import pyparsing as pp

_TEXT_SETTINGS = ("python", "workdir", "setup")


class Token(NamedTuple):
    """One piece of a line, such as its host or a setting."""

    kind: str
    offset: int
    parts: tuple[str, ...]


def tokenize(line: str) -> list[Token]:
    """Splits a line into tokens. Every line parses: what does not fit is one last token of the kind `junk`."""
    tokens: list[Token] = list(_START.parse_string(line))
    if tokens and tokens[-1].kind == "rest":
        rest = tokens.pop()
        for token in _tokenize_rest(rest.parts[0]):
            tokens.append(token._replace(offset=rest.offset + token.offset))
    return [_without_leading_spaces(token, line) for token in tokens]


@functools.lru_cache(64)
def _tokenize_rest(text: str) -> tuple[Token, ...]:
    """Reads what follows the host. A file may have 65,536 lines, and most of them share this part."""
    return tuple(_REST.parse_string(text))


def _without_leading_spaces(token: Token, line: str) -> Token:
    """Corrects the offset, since pyparsing gives an alternative the one before the spaces that it skips."""
    from_token = line[token.offset :].lstrip()
    return token._replace(offset=len(line) - len(from_token))


def _token(kind: str, expression: pp.ParserElement) -> pp.ParserElement:
    return expression.add_parse_action(lambda _, offset, parts: Token(kind, offset, tuple(parts)))


def _end_of_line() -> pp.ParserElement:
    comment = pp.Suppress(pp.Regex("#.*"))
    junk = _token("junk", pp.Regex(r"\S.*"))
    return comment | pp.StringEnd() | junk


def _start_grammar() -> pp.ParserElement:
    """The user and the host, and what follows them as one token of the kind `rest`."""
    user = _token("user", pp.Regex(r"[^\s#:=\[]*@"))
    ipv6 = _token("ipv6", pp.Regex(r"\[[^\]\s]*:[^\]\s]*\]"))
    host = _token("host", pp.Regex(r"(?:[\w.-]|\[[^\[\]#]*\])+"))
    rest = _token("rest", pp.Regex(".*").leave_whitespace())
    return pp.Opt(user) + ((ipv6 | host) + rest | _end_of_line())


def _rest_grammar() -> pp.ParserElement:
    """The GPU ids and the settings."""
    number = pp.Regex(r"[0-9]+(?![\w.])")
    uuid = _token("uuid", pp.Regex(r"(?i:GPU|MIG)-[0-9A-Za-z][0-9A-Za-z/-]*"))
    indices = _token("indices", number + pp.Opt(pp.Suppress("-") + number))
    gpus = _token("colon", pp.Literal(":")) + pp.Opt(pp.DelimitedList(uuid | indices))

    double_quoted = pp.QuotedString('"', esc_quote='\\"', convert_whitespace_escapes=False)
    single_quoted = pp.QuotedString("'", convert_whitespace_escapes=False)
    quoted = double_quoted | single_quoted
    # `python= workdir=/x` has an empty value; it does not name an interpreter "workdir=/x".
    unquoted = r"(?!(?<=\s)[\w-]+=)[^\s#\"'“”‘’]"
    equals = pp.Suppress("=")
    text_key = pp.Regex(rf"(?i:{'|'.join(_TEXT_SETTINGS)})\b")
    text_setting = text_key + equals + (quoted | pp.Regex(unquoted + r"\S*"))
    word_setting = pp.Regex(r"[A-Za-z][\w-]*") + equals + (quoted | pp.Regex(unquoted + r"[^\s#,]*"))
    setting = _token("setting", text_setting) | _token("setting", word_setting)
    spare = _token("spare", pp.Regex(r"(?i:spare)(?![^\s#,])"))

    comma = pp.Opt(pp.Suppress(","))
    settings = pp.ZeroOrMore((setting | spare) + comma)
    return pp.Opt(gpus) + comma + settings + _end_of_line()


_START = _start_grammar().parse_with_tabs()
_REST = _rest_grammar().parse_with_tabs()
