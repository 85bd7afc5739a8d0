"""`--env-file`: NAME=VALUE lines, as dotenv and `.deepspeed_env` files have them."""

import io
import re

from launcher.spec.text import Mistake, Position, refuse_if_any, split_lines

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_INVISIBLE_INDENT = re.compile(
    r"(?m)^[^\S\n]*[\ufeff\u200b\udca0](?:[^\S\n]|[\ufeff\u200b\udca0])*(?=#|$|\w[\w \t]*=)"
)
_CURLY_QUOTES = tuple("“”‘’")
# dotenv reads more escapes than we do, and would spoil "C:\runs" or a password in single quotes. So those
# backslashes pass through it as lone surrogates, which no decoded file holds.
_BACKSLASH, _TWO_BACKSLASHES = "\ud800", "\ud801"
_NO_ESCAPE = re.compile(r'\\(?![nt"])')


def parse_env_file(text: str, file: str) -> dict[str, str]:
    """Returns the variables that `text` sets. Nothing is expanded: `$HOME` stays those five characters."""
    # `dotenv_values` would pass over a bad line with a mere log message.
    from dotenv.parser import parse_stream

    text = _INVISIBLE_INDENT.sub("", "\n".join(split_lines(text)))
    text = _NO_ESCAPE.sub(_BACKSLASH, text.replace("\\\\", _TWO_BACKSLASHES))
    variables = {}
    mistakes = []
    for name, value, (source, line), failed in parse_stream(io.StringIO(text)):
        if name is None and not failed:
            continue
        written = source.partition("=")[2].lstrip()
        is_sound = "\x00" not in source and not (value and written.startswith(_CURLY_QUOTES))
        if name and value is not None and is_sound and VARIABLE_NAME.fullmatch(name):
            pair = "\\" if written.startswith('"') else "\\\\"
            variables[name] = value.replace(_TWO_BACKSLASHES, pair).replace(_BACKSLASH, "\\")
            continue
        line += source.removesuffix(source.lstrip()).count("\n")  # dotenv counts from the blank lines above
        # The line is not quoted in the message, since it may hold a secret.
        remedy = "Write NAME=VALUE, and close any quotes with straight ones."
        mistakes.append(Mistake(Position(file, line, 1, ""), "this line does not set a variable", remedy))
    refuse_if_any(mistakes)
    return variables
