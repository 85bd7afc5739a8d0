"""The names and fields of events on disk."""

import inspect
import json
from typing import get_args

from support import ROOT

from launcher import protocol as p
from launcher.diagnosis import events
from launcher.record import schema


def test_every_event_has_a_place_in_the_journal_and_keeps_all_its_fields():
    own = {kind for kind in vars(events).values() if getattr(kind, "__module__", "") == events.__name__}
    assert set(get_args(events.Occurrence)) == {*own, *p.HISTORY} - {events.Event, p.Accepted}
    for kind in get_args(events.Occurrence):
        what = kind(*([] for _ in inspect.signature(kind).parameters))
        kept = schema.from_line(json.loads(json.dumps(schema.to_line(events.Event(1, 2, what, 3, 4), 5))))
        expected = p.Ending(what.reason, what.lost) if kind is p.Ending else what
        assert kept == events.Event(1, 2, expected, 3, 4) and type(kept.what) is kind


def test_events_of_different_kinds_are_never_equal():
    assert events.Stopping() != events.Unchecked()
    assert events.HostLost("node1") != events.TakenOver("node1")


def test_format_1_keeps_its_names_on_disk():
    lines = (ROOT / "tests/formats/1/killed/events.jsonl").read_text().splitlines()
    (old,) = [line for line in map(json.loads, lines) if line["event"] == "Examined"]
    event = schema.from_line(old)
    assert {"idle_seconds", "progress_count"} <= event.what.snapshots[0].keys()
    assert schema.to_line(event, 0)["snapshots"] == old["snapshots"]
