"""Looking a host up in known_hosts. paramiko's reader gives up at the first marker, and knows no wildcards."""

import base64
import hmac
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.common import debuglog


@dataclass
class KnownKeys:
    """The keys that known_hosts has for one host."""

    trusted: dict[bytes, str] = field(default_factory=dict)
    """Each key, with its type."""
    revoked: set[bytes] = field(default_factory=set)


def look_up(name: str, files: Iterable[str]) -> KnownKeys:
    known = KnownKeys()
    for path in files:
        try:
            with open(path, errors="replace") as file:
                lines = file.readlines()
        except OSError:
            debuglog.passed_over()
            continue
        for line in lines:
            words = line.split()
            marker = words.pop(0) if words and words[0].startswith("@") else ""
            try:
                if len(words) < 3 or words[0].startswith("#") or not _matches(name.lower(), words[0]):
                    continue
                key = base64.b64decode(words[2])
            except ValueError:
                debuglog.passed_over()
                continue
            if marker == "@revoked":
                known.revoked.add(key)
            elif not marker:
                known.trusted[key] = words[1]
    return known


def _matches(name: str, patterns: str) -> bool:
    if patterns.startswith("|1|"):
        salt, hashed = map(base64.b64decode, patterns[3:].split("|"))
        return hmac.digest(salt, name.encode(), "sha1") == hashed
    hits = [pattern for pattern in patterns.lower().split(",") if _fits(name, pattern.removeprefix("!"))]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


def _fits(name: str, pattern: str) -> bool:
    if "*" not in pattern and "?" not in pattern:
        return name == pattern
    return re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name) is not None
