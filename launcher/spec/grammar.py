"""The syntax of one line of a resource file. What the tokens may hold is checked in `resources`."""

import pyparsing as pp

from launcher.spec.tokens import Token

TEXT_SETTINGS = ("python", "workdir", "setup")


def _token(kind: str, expression: pp.ParserElement) -> pp.ParserElement:
    return expression.add_parse_action(lambda _, offset, parts: Token(kind, offset, tuple(parts)))


def _grammar() -> tuple[pp.ParserElement, pp.ParserElement]:
    """A line up to the end of its host, and the rest, which most lines of a long file share."""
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
    start = pp.Opt(user) + ((ipv6 | host) + _token("rest", pp.Regex(".*").leave_whitespace()) | end)
    return start.parse_with_tabs(), (pp.Opt(gpus) + comma + options + end).parse_with_tabs()


_START, _REST = _grammar()


def parse_start(line: str) -> list[Token]:
    """The user and the host, and what follows them as one token of the kind `rest`."""
    return list(_START.parse_string(line))


def parse_rest(text: str) -> list[Token]:
    return list(_REST.parse_string(text))
