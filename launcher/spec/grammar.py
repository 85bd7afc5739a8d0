"""The syntax of one line of a resource file. What the tokens may hold is checked in `resources`."""

from typing import NamedTuple

import pyparsing as pp

TEXT_SETTINGS = ("python", "workdir", "setup")


class Token(NamedTuple):
    kind: str
    offset: int
    parts: tuple[str, ...]


def _token(kind: str, expression: pp.ParserElement) -> pp.ParserElement:
    return expression.add_parse_action(lambda _, offset, parts: Token(kind, offset, tuple(parts)))


def _grammar() -> pp.ParserElement:
    user = _token("user", pp.Regex(r"[^\s#:=\[]*@"))
    ipv6 = _token("ipv6", pp.Regex(r"\[[^\]\s]*:[^\]\s]*\]"))
    host = _token("host", pp.Regex(r"(?:[\w.-]|\[[^\[\]#]*\])+"))

    number = pp.Regex(r"[0-9]+(?![\w.])")
    uuid = _token("uuid", pp.Regex(r"(?i:GPU|MIG)-[0-9A-Za-z][0-9A-Za-z/-]*"))
    indices = _token("indices", number + pp.Opt(pp.Suppress("-") + number))
    gpus = _token("colon", pp.Literal(":")) + pp.Opt(pp.DelimitedList(uuid | indices))

    quoted = pp.QuotedString('"', esc_quote='\\"', convert_whitespace_escapes=False) | pp.QuotedString(
        "'", convert_whitespace_escapes=False
    )
    # `python= workdir=/x` has an empty value; it does not name an interpreter "workdir=/x".
    unquoted = r"(?!(?<=\s)[\w-]+=)[^\s#\"'“”‘’]"
    equals = pp.Suppress("=")
    text_key = pp.Regex(rf"(?i:{'|'.join(TEXT_SETTINGS)})\b")
    text_setting = text_key + equals + (quoted | pp.Regex(unquoted + r"\S*"))
    word_setting = pp.Regex(r"[A-Za-z][\w-]*") + equals + (quoted | pp.Regex(unquoted + r"[^\s#,]*"))
    setting = _token("setting", text_setting) | _token("setting", word_setting)
    spare = _token("spare", pp.Regex(r"(?i:spare)(?![^\s#,])"))

    comma = pp.Opt(pp.Suppress(","))
    end = pp.Suppress(pp.Regex("#.*")) | pp.StringEnd() | _token("junk", pp.Regex(r"\S.*"))
    options = pp.ZeroOrMore((setting | spare) + comma)
    return pp.Opt(user) + pp.Opt((ipv6 | host) + pp.Opt(gpus) + comma + options) + end


_LINE = _grammar().parse_with_tabs()


def tokenize(line: str) -> list[Token]:
    """Every line parses: what does not fit comes back as one last token of the kind `junk`."""
    tokens: list[Token] = list(_LINE.parse_string(line))
    # An alternative is handed the offset before the spaces that it skips.
    return [t._replace(offset=len(line) - len(line[t.offset :].lstrip())) for t in tokens]
