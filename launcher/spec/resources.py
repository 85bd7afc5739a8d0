"""A resource file's text to entries, with all of its mistakes."""

import difflib
import ipaddress
import re

from launcher import wording
from launcher.common import debuglog
from launcher.spec.entry import MAX_WORKERS, Entry, GpuId
from launcher.spec.grammar import tokenize
from launcher.spec.hostlist import BadRange, HostPattern
from launcher.spec.schedulers import GRID_ENGINE_LINE
from launcher.spec.text import Mistake, Position, split_lines

_KEYS = ("slots", "port", "python", "workdir", "interface", "address", "setup")
_IGNORED_KEYS = ("max_slots", "max-slots")
_LOWEST_PORT_LIKE_ID = 256
_LONGEST_LINE = 16_384
_LONGEST_HOST = 253
_MOST_MISTAKES = 1000
_SPACES = re.compile(r"[\s\udca0]")  # \udca0 is a non-breaking space saved as Latin-1
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff]")
_TOO_MANY = f"this asks for more than {MAX_WORKERS:,} workers, which is the limit"

# What to say about text that the grammar cannot read: the first pattern that matches its start.
_JUNK_ADVICE = [
    (r".*\x00", "this line holds NUL bytes", "Save the file again as plain UTF-8 text."),
    (
        r":\s*[0-9]",
        "a host takes one colon, before its GPU ids",
        "For an SSH port, write host:0,1 port=2222.",
    ),
    (r"[\w-]+\s*=\s*[\"']", "this quote is never closed", "Close it on the same line."),
    (r"[\w-]+\s*=\s*[“”‘’]", "these are typographic quotes", "Use straight ones: \" or '."),
    (r"[\w-]+\s*=", "this setting has no value", "Write it as key=value."),
    (r"(?i:slots|port)\b", "this setting has no =", "Write it like slots=4 or port=2222."),
    (r"\[", "this bracket is never closed", "Write a range like node[01-04]."),
    (r"[：，–—−＃]", "this only looks like one of : , - #", "Type the plain ASCII character instead."),
    (r"//|;\s*[^\s0-9]", "unexpected text", "Start a comment with #, and put one host on each line."),
]


def parse_resources(text: str, file: str) -> tuple[list[Entry], list[Mistake]]:
    entries: list[Entry] = []
    mistakes: list[Mistake] = []
    workers = 0
    for number, raw in enumerate(split_lines(text), 1):
        cleaned = _SPACES.sub(" ", _INVISIBLE.sub("", raw))
        if cleaned.lstrip()[:1] in ("", "#"):
            continue
        line = _Line(Position(file, number, 1, cleaned))
        mistakes += line.mistakes
        if len(mistakes) > _MOST_MISTAKES:
            problem = f"{file} was read only up to line {number:,}, since it has so many mistakes"
            mistakes.append(Mistake(None, problem, "Check that it is the right file."))
            break
        if line.mistakes:
            continue
        workers += line.least_workers()
        if workers > MAX_WORKERS:
            mistakes.append(Mistake(line.position, _TOO_MANY, "Shorten the ranges or lower the counts."))
            break
        entries += line.entries()
    if not mistakes and all(entry.spare for entry in entries):
        mistakes.append(Mistake(None, f"{file} names no host to run on", "Add a line such as: localhost"))
    return entries, mistakes


class _Line:
    """Checks a line's tokens one by one, and keeps ranges unexpanded until they are known to be small."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.mistakes: list[Mistake] = []
        self._user: str | None = None
        self._hosts: HostPattern | None = None
        self._colon: Position | None = None
        self._gpus: list[tuple[range | str, Position]] = []
        self._spare = False
        self._settings: dict[str, str] = {}
        self._read()

    def least_workers(self) -> int:
        assert self._hosts is not None
        listed = sum(len(ids) if isinstance(ids, range) else 1 for ids, _ in self._gpus)
        return self._hosts.count() * max(1, listed, int(self._settings.get("slots", 0)))

    def entries(self) -> list[Entry]:
        assert self._hosts is not None
        gpus: list[tuple[GpuId, Position]] = []
        for ids, position in self._gpus:
            if isinstance(ids, str):
                gpus.append((ids, position))
            else:
                gpus += [(index, position) for index in ids]
        settings = dict(self._settings)
        port = _pop_number(settings, "port")
        slots = _pop_number(settings, "slots")
        return [
            Entry(self.position, host, self._user, port, tuple(gpus), slots, self._spare, settings)
            for host in self._hosts.names()
        ]

    def _wrong(self, position: Position, problem: str, remedy: str) -> None:
        self.mistakes.append(Mistake(position, problem, remedy))

    def _read(self) -> None:
        text = self.position.text
        if len(text.partition("#")[0].strip()) > _LONGEST_LINE:
            return self._wrong(self.position, "this line is too long", "Put one host on each line.")
        address = text.split()[0].rpartition("@")[2]
        if address.count(":") > 1 and _is_ipv6(address):
            return self._wrong(self.position, "an IPv6 address needs brackets", f"Write [{address}].")
        if grid_engine := GRID_ENGINE_LINE.fullmatch(text):  # its slots are cores, and say nothing of GPUs
            text = text[: grid_engine.end(1)]
        for token in tokenize(text):
            getattr(self, f"_take_{token.kind}")(self.position.at(token.offset), *token.parts)
        if not self.mistakes:
            self._check_whole()

    def _check_whole(self) -> None:
        if self._hosts is None:
            self._wrong(self.position, "this line names no host", "Write user@host.")
        elif self._colon and not self._gpus:
            self._wrong(
                self._colon, "no GPU ids follow the colon", "List them (host:0,1), or remove the colon."
            )
        elif self._colon and "slots" in self._settings:
            self._wrong(self._colon, "this line has both GPU ids and slots=", "Keep one of the two.")
        elif len(self._gpus) == 1:
            ids, position = self._gpus[0]
            if isinstance(ids, range) and len(ids) == 1 and ids[0] >= _LOWEST_PORT_LIKE_ID:
                remedy = f"The colon takes GPU ids. For an SSH port, write port={ids[0]} after the host."
                self._wrong(position, f"{ids[0]} looks like a port, not a GPU id", remedy)

    def _take_user(self, position: Position, text: str) -> None:
        self._user = text.removesuffix("@")
        if self._user.startswith("-"):
            self._wrong(position, "ssh would read this user as an option", "A user cannot start with a dash.")
        elif not re.fullmatch(r"\w[\w.@\\+-]{0,255}", self._user):
            self._wrong(position, "this is not a user name", "Write user@host, or only the host.")

    def _take_ipv6(self, position: Position, text: str) -> None:
        self.position = position
        if _is_ipv6(text[1:-1]):
            self._hosts = HostPattern(text[1:-1])
        else:
            self._wrong(position, "this is not an IPv6 address", "Write it like [fd00::1]:0,1.")

    def _take_host(self, position: Position, text: str) -> None:
        self.position = position
        if text.startswith("-"):
            self._wrong(position, "ssh would read this host as an option", "A host cannot start with a dash.")
        elif not text.isascii() or not re.search("[0-9A-Za-z]", text):
            self._wrong(position, "this is not a host name", "Use ASCII letters, digits, dots and dashes.")
        elif len(re.sub(r"\[.*?\]", "0", text)) > _LONGEST_HOST:
            self._wrong(
                position, "this host name is too long", f"Names have {_LONGEST_HOST} characters at most."
            )
        try:
            self._hosts = HostPattern(text)
        except BadRange as error:
            self._wrong(position.at(position.column - 1 + error.offset), error.problem, error.remedy)

    def _take_colon(self, position: Position, _: str) -> None:
        self._colon = position

    def _take_uuid(self, position: Position, text: str) -> None:
        self._gpus.append((text[:3].upper() + text[3:], position))

    def _take_indices(self, position: Position, low: str, high: str | None = None) -> None:
        high = high or low
        if max(len(low), len(high)) > 18 or int(high) - int(low) >= MAX_WORKERS:
            self._wrong(position, _TOO_MANY, "List the GPU ids as nvidia-smi shows them.")
        elif int(low) > int(high):
            self._wrong(position, "this range runs backwards", f"Write {high}-{low}.")
        else:
            self._gpus.append((range(int(low), int(high) + 1), position))

    def _take_spare(self, position: Position, _: str) -> None:
        self._spare = True

    def _take_setting(self, position: Position, key: str, value: str) -> None:
        key = key.lower()
        if key in _IGNORED_KEYS:
            return
        if key not in _KEYS:
            if close := difflib.get_close_matches(key, _KEYS, 1):
                remedy = f"Did you mean {close[0]}=?"
            else:
                remedy = f"The settings are: {', '.join(_KEYS)}."
            self._wrong(position, f"there is no setting {wording.clip(key, 30)}=", remedy)
        elif self._settings.setdefault(key, value) != value:
            self._wrong(position, f"{key}= is given twice", "Keep one.")
        elif key in ("slots", "port"):
            most = MAX_WORKERS if key == "slots" else 65535
            if not (re.fullmatch("[0-9]{1,9}", value) and 1 <= int(value) <= most):
                problem = f"{key}= takes a whole number from 1 to {most:,}"
                self._wrong(position, problem, "Write it like slots=4 or port=2222.")
        elif not value or "\x00" in value:
            self._wrong(position, f"{key}= has no usable value", "Give it one, or remove it.")

    def _take_junk(self, position: Position, text: str) -> None:
        for pattern, problem, remedy in _JUNK_ADVICE:
            if re.match(pattern, text[:200]):
                return self._wrong(position, problem, remedy)
        if self._hosts is None:
            self._wrong(
                position, "a host name belongs here", "Write host, or host:0,1. Comments start with #."
            )
        elif self._settings:
            self._wrong(position, "unexpected text", 'Quote a value with spaces: setup="module load cuda".')
        elif self._colon:
            remedy = "List ids with commas, like host:0,1 or host:0-3, and put one host on each line."
            self._wrong(position, "this is not a GPU id or a setting", remedy)
        else:
            remedy = "Put one host on each line, with GPU ids after a colon (host:0,1) or a count (slots=2)."
            self._wrong(position, "unexpected text after the host", remedy)


def _pop_number(settings: dict[str, str], key: str) -> int | None:
    if key not in settings:
        return None
    return int(settings.pop(key))


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        debuglog.passed_over()
        return False
    return re.fullmatch(r"[\w:.%-]+", text, re.ASCII) is not None
