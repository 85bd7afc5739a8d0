"""What a later launcher, a sweep's task and a retry get of a run's options, as the rows decide it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from launcher.options.record import Options
from launcher.options.row import Heir, rows_of
from launcher.options.table import option_of, subject_of

_ROWS = rows_of(Options)


def for_task(sweep: Options) -> Options:
    """Returns the options that each task starts from."""
    defaults = {row.name: row.default for row in _ROWS if Heir.TASKS not in row.inherited_by}
    return dataclasses.replace(sweep, **defaults)


def for_takeover(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values for a later launcher, by name: those that a host may write to its disk, and the secrets."""
    public = {}
    secret = {}
    for row in _ROWS:
        if Heir.TAKEOVER not in row.inherited_by:
            continue
        if row.secret:
            secret[row.name] = getattr(options, row.name)
        else:
            public[row.name] = getattr(options, row.name)
    return public, secret


def after_takeover(handed_over: Mapping[str, Any], own: Options) -> Options:
    """Returns the options of a launcher that takes a run over. `own` are those that it was started with.

    The hosts cannot set anything that is not inherited, whatever they send. A secret that they have lost gets
    its default.
    """
    inherited = {}
    for row in _ROWS:
        if Heir.TAKEOVER in row.inherited_by:
            inherited[row.name] = handed_over.get(row.name, row.default)
    return dataclasses.replace(own, **inherited)


def for_retry(words: Iterable[str]) -> tuple[list[str], list[str]]:
    """Returns the words of a command line that may be recorded, and the subjects of those that are secret.

    A retry repeats the first, and asks the user to give the second again.
    """
    recorded = []
    withheld = []
    for word in words:
        option = option_of(word)
        if Heir.RETRY not in option.inherited_by:
            continue
        if option.is_secret(word.partition("=")[2]):
            withheld.append(subject_of(word))
        else:
            recorded.append(word)
    return recorded, withheld
