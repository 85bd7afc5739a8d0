"""What an error's text speaks of: a failed write, files that are missing, or a port."""

import re

from launcher.diagnosis.evidence import Error
from launcher.diagnosis.failure.causes import Failure

FAILED_WRITE = (
    r"No space left on device|Disk quota exceeded|File too large|killed by SIGXFSZ|unexpected pos \d+ vs \d+"
    r"|PytorchStreamWriter failed writing|OSError: .*\d+ requested and \d+ written"
)
MISSING_FILE = (
    r"(?i)No such file|FileNotFoundError|not found|(does not|doesn't|do not) exist|No module named"
    r"|(can ?not|can't|could ?not|couldn't|unable to|failed to) (find|open|load)|not a (local )?(folder|directory)"
    r"|does not appear to have a file|Repo id must|Incorrect path_or_model_id|no file named"
)
BUSY_PORT = r"EADDRINUSE|[Aa]ddress already in use"

_PORT_PREFIX = "tcp://:"  # as probe/paths.py gives a port
_HEADER = "Traceback (most recent call last):"
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_CHAINED = ("another exception occurred:", "of the following exception:", "Original")
_QUOTED = re.compile(r"""(?<!\w)(['"`])(.+?)\1""")
_BARE_PATH = re.compile(r"[\w.~+@=/-]*(?:/|\.[A-Za-z])[\w.+@=/-]*")
_LAST_WORD = re.compile(r"(?:directory:?|filename|Error:) ([\w.-]+)(?: does not exist| not found|$)")
_PORT = re.compile(r"(?:\bport:? |address \('[^']*', |(?:[\]*]|(?:\d+\.){3}\d+|localhost):)(\d{2,5})\b")
_MOST_LINES = 5
_MOST_NAMES = 6


def tells_of_a_peer(message: str) -> bool:
    """Whether an exception with this message is a mere consequence of another rank's failure."""
    return Failure(rank=0, time=0.0, exit=None, error=Error(message), details=message).is_consequence


def last_words(failure: Failure) -> str:
    """Its traceback. Without a probe that is cut from its stderr, where errors that it survived stand too."""
    text = _RANK_PREFIX.sub("", failure.details)
    if failure.error:
        return text
    *earlier, last = text.split(_HEADER)
    if not earlier:
        return "\n".join(text.splitlines()[-_MOST_LINES:])
    while len(earlier) > 1 and earlier[-1].rstrip().endswith(_CHAINED):
        last = earlier.pop() + _HEADER + last
    return _HEADER + last


def messages(failure: Failure) -> str:
    """What its exceptions say, without the quoted code."""
    return "\n".join(line for line in last_words(failure).splitlines() if not line.startswith("  "))


def is_failed_write(failure: Failure) -> bool:
    said = messages(failure)
    # All that `torch.save` says from 2.16 on. Elsewhere, a failed read has the same words.
    is_saving = any("save" in frame.function and not frame.is_users for frame in failure.stack)
    return bool(re.search(FAILED_WRITE, said)) or (is_saving and "iostream error" in said)


def written_files(failure: Failure) -> list[str]:
    said = re.findall(rf"(?m)(?:{FAILED_WRITE}): (?:'.*' -> )?'(.*)'$", messages(failure))
    return _known_paths(failure) or said[-1:]


def missing_files(failure: Failure) -> list[str]:
    """The likeliest first. Libraries word this freely, so these may include words that are no paths."""
    lines = [line for line in messages(failure).splitlines() if re.search(MISSING_FILE, line)]
    if known := _known_paths(failure) if lines else []:
        return known
    names = []
    for line in reversed(lines):
        if module := re.search(r"No module named '([\w.]+)'", line):
            # Not the bare folder: one named wandb holds logs.
            names += [module[1].replace(".", "/") + ending for ending in (".py", "/__init__.py")]
            continue
        said = re.sub(r"^[\w.]+(?=: )|\S+://\S+", "Error", line[:1000])
        quoted = [match[2] for match in _QUOTED.finditer(said)]
        if not re.search("(?i)file|director|folder|path", line):  # "split 'data' not found" is about no file
            quoted = [name for name in quoted if _BARE_PATH.search(name)]
        words = [word.rstrip(".") for word in _BARE_PATH.findall(_QUOTED.sub(" ", said))]
        names += quoted + words + _LAST_WORD.findall(said)
    return list(dict.fromkeys(name for name in names if name.strip("./")))[:_MOST_NAMES]


def named_port(failure: Failure) -> int | None:
    """The port that the error names, or that the probe saw it bind."""
    lines = [line for line in messages(failure).splitlines() if re.search(BUSY_PORT, line)]
    said = [number for line in lines for number in _PORT.findall(line)]
    paths = failure.error.paths if failure.error else ()
    seen = [path.removeprefix(_PORT_PREFIX) for path in paths if path.startswith(_PORT_PREFIX)]
    return next((int(number) for number in said + seen if int(number) < 1 << 16), None)


def possible_ports(failure: Failure) -> list[int]:
    """The named port, or else the numbers in the quoted code, the innermost first."""
    if port := named_port(failure):
        return [port]
    code = [line for line in last_words(failure).splitlines() if line.startswith("    ")]
    numbers = [int(number) for line in reversed(code) for number in re.findall(r"\b\d{4,5}\b", line)]
    return [number for number in dict.fromkeys(numbers) if number < 1 << 16][:_MOST_NAMES]


def _known_paths(failure: Failure) -> list[str]:
    if failure.error is None:
        return []
    return [path for path in failure.error.paths if path.startswith("/")]
