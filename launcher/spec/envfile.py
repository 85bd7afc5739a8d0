"""`--env-file`: NAME=VALUE lines, as dotenv and `.deepspeed_env` files have them."""

import re

from launcher.spec.text import Mistake, Place, refuse_if_any, split_lines

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SPACE = r"[^\S\n]"
_ASSIGNMENT = re.compile(
    rf"""(?:export{_SPACE}+)?(?P<name>{VARIABLE_NAME.pattern}){_SPACE}*=
    (?: {_SPACE}*"(?P<double>(?:\\.|[^"\\])*)"{_SPACE}*(?:\#[^\n]*)?
      | {_SPACE}*'(?P<single>[^']*)'{_SPACE}*(?:\#[^\n]*)?
      | (?!{_SPACE}*["'“”‘’])(?P<bare>[^\n]*)
    )(?=\n|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_NOTHING = re.compile(r"(?:[\s\ufeff\u200b\udca0]|#[^\n]*)*")
_ESCAPES = {"n": "\n", "t": "\t", '"': '"', "\\": "\\"}


def parse_env_file(text: str, file: str) -> dict[str, str]:
    """Nothing is expanded: `$HOME` stays those five characters."""
    text = "\n".join(split_lines(text)) + "\n"
    variables = {}
    mistakes = []
    position = 0
    while (blank := _NOTHING.match(text, position)) and (position := blank.end()) < len(text):
        match = _ASSIGNMENT.match(text, position)
        if match and "\x00" not in match[0]:
            variables[match["name"]] = _value(match)
            position = match.end()
            continue
        # The line is not quoted in the message, since it may hold a secret.
        place = Place(file, text.count("\n", 0, position) + 1, 1, "")
        remedy = "Write NAME=VALUE, and close any quotes with straight ones."
        mistakes.append(Mistake(place, "this line does not set a variable", remedy))
        position = text.index("\n", position)
    refuse_if_any(mistakes)
    return variables


def _value(match: re.Match[str]) -> str:
    if match["double"] is not None:
        return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), match["double"])
    if match["single"] is not None:
        return match["single"]
    return re.split(r"\s#", match["bare"], maxsplit=1)[0].strip()
