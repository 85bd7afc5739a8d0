"""Turning JSON into typed records, checking each field against its annotation."""

import functools
import operator
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from launcher.common import debuglog

T = TypeVar("T")

_Layout = tuple[list[tuple[int, Callable[[Any], Any]]], Callable[[list[Any]], Any]]
"""For data with certain keys and types: the values that need a reader, and how to pick the record's fields from the
values and the defaults. Thousands of ranks send the same few layouts, so each is worked out once."""
_LAYOUTS_KEPT = 256


class Malformed(ValueError):
    """A value does not fit the record that it is read as."""


def read(kind: type[T], data: object) -> T:
    """Fields that `kind` lacks are passed over, and those that `data` lacks get their defaults."""
    try:
        record: T = _reader(typing.cast(Any, kind))(data)
    except (TypeError, AttributeError) as error:
        raise Malformed(f"not a {kind.__name__}: {error}") from None
    return record


def read_or_none(kind: type[T], data: object) -> T | None:
    try:
        return read(kind, data)
    except Malformed:
        debuglog.passed_over()
        return None


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin = typing.get_origin(hint)
    parts = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):  # always `X | None`
        present = _reader(parts[0])
        return lambda value: None if value is None else present(value)
    if origin is typing.Literal:
        return lambda value: value if value in parts else _refuse(value)
    if origin is dict:
        key, item = map(_reader, parts)
        return lambda value: {key(name): item(each) for name, each in value.items()}
    if origin is tuple:  # always `tuple[X, ...]`
        return _sequence_reader(parts[0])
    if hasattr(hint, "_fields"):
        return _record_reader(hint)
    allowed = (int, float) if hint is float else hint
    return lambda value: value if isinstance(value, allowed) else _refuse(value)


def _plain_types(hint: Any) -> frozenset[type]:
    """The types that need no reader. Thousands of ranks report every second, so a call for each value is too slow."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return _plain_types(typing.get_args(hint)[0]) | {type(None)}
    if hint is float:
        return frozenset([int, float])
    if hint in (int, str, bool):
        return frozenset([hint])
    return frozenset()


def _sequence_reader(hint: Any) -> Callable[[Any], Any]:
    item = _reader(hint)
    plain = _plain_types(hint)
    latest: tuple[object, object] = [], ()

    def read_sequence(value: Any) -> Any:
        nonlocal latest
        if not isinstance(value, (list, tuple)):
            _refuse(value)
        if plain.issuperset(map(type, value)):
            return tuple(value)
        known = latest
        if value != known[0]:  # most ranks have the same stack as the one before
            known = latest = list(value), tuple(map(item, value))
        return known[1]

    return read_sequence


def _record_reader(kind: Any) -> Callable[[Any], Any]:
    """A record is an object, or an array of its fields in order."""
    hints = typing.get_type_hints(kind)
    readers = {name: _reader(hint) for name, hint in hints.items()}
    plain = {name: _plain_types(hint) for name, hint in hints.items()}
    defaults = [kind._field_defaults.get(name) for name in hints]

    @functools.lru_cache(_LAYOUTS_KEPT)
    def layout(names: tuple[str, ...], given: tuple[type, ...]) -> _Layout:
        indices = {name: index for index, name in enumerate(names[: len(given)]) if name in hints}
        if missing := hints.keys() - indices.keys() - kind._field_defaults.keys():
            raise TypeError(f"no {min(missing)}")
        to_read = [
            (index, readers[name]) for name, index in indices.items() if given[index] not in plain[name]
        ]
        order = [indices.get(name, len(given) + number) for number, name in enumerate(hints)]
        if len(order) == 1:  # `itemgetter` would give the bare value
            return to_read, lambda values: [values[order[0]]]
        return to_read, operator.itemgetter(*order)

    def read_record(value: Any) -> Any:
        if type(value) is dict:
            names = tuple(value)
            values = [*value.values()]
        else:
            names = kind._fields
            values = [*value]
        to_read, in_order = layout(names, tuple(map(type, values)))
        for index, reader in to_read:
            values[index] = reader(values[index])
        return tuple.__new__(kind, in_order(values + defaults))

    return read_record


def _refuse(value: object) -> typing.NoReturn:
    raise TypeError(f"unexpected {value!r:.60}")
