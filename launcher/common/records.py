"""A `NamedTuple` and a `TypedDict` that are quick to define, for the code that every host loads at every start.

The standard ones compile a constructor or the annotations of each class, which was a tenth of an agent's start.
"""

from __future__ import annotations

from operator import itemgetter
from typing import TYPE_CHECKING

__all__ = ["NamedTuple", "TypedDict"]

if TYPE_CHECKING:
    from typing import NamedTuple, TypedDict
else:

    class _WithFields(type):
        def __new__(cls, name, bases, body):
            fields = tuple(body.get("__annotations__", ()))
            defaults = {field: body[field] for field in fields if field in body}
            body |= {field: property(itemgetter(place)) for place, field in enumerate(fields)}
            body |= {"__slots__": (), "_fields": fields, "_field_defaults": defaults}
            return super().__new__(cls, name, bases, body)

    class NamedTuple(tuple, metaclass=_WithFields):
        """Its subclasses need `from __future__ import annotations`."""

        def __new__(cls, *values, **named):
            if not values and tuple(named) == cls._fields:  # as every message arrives
                values = named.values()
            elif named or len(values) != len(cls._fields):
                rest, known = cls._fields[len(values) :], cls._field_defaults | named
                values += tuple([known[field] for field in rest if field in known])
                if len(values) != len(cls._fields) or named.keys() - rest:
                    raise TypeError(f"{cls.__name__} has the fields {', '.join(cls._fields)}")
            return tuple.__new__(cls, values)

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._asdict().items())})"

        def _asdict(self):
            return dict(zip(self._fields, self))

        def _replace(self, **changes):
            return type(self)(**self._asdict() | changes)

    class TypedDict:
        def __init_subclass__(cls, total=True):
            pass

        def __new__(cls, **fields):
            return fields
