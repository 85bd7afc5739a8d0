"""The page's sections, in their order."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from launcher import wording
from launcher.diagnosis.events import Event
from launcher.diagnosis.history import History
from launcher.diagnosis.roster import NOT_SEEN
from launcher.render import split
from launcher.render.closing import describe_time
from launcher.render.jobs import describe_jobs
from launcher.render.page import charts
from launcher.render.page.markup import Markup, joined, table, tag
from launcher.render.page.style import STYLE
from launcher.render.page.timeline import Mark, marks_of
from launcher.render.tasks import task_table
from launcher.results.report import FindingReport, HardwareReport, RankTime, Report, SlowReport

_MOST_MARKS = 1000
_MOST_FINDINGS = 20
_MOST_OPEN_ROWS = 16
_CHARTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_seconds": ("Step time", wording.duration),
    "memory": ("Memory", lambda mib: wording.size(mib * 2**20)),
    "gpu_memory": ("GPU memory", lambda mib: wording.size(mib * 2**20)),
}
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render_page(report: Report, command: list[str], history: History, events: Iterable[Event]) -> str:
    marks = marks_of(events)
    seconds = max(1.0, history.length * history.interval, report["seconds"], *(each.ended for each in marks))
    title = f"run {report['run_id']}: {report['outcome']}"
    body = [
        tag("h1", title),
        tag("p", wording.clip(shlex.join(command), 500), class_="quiet"),
        tag("p", _size_and_time(report), class_="quiet"),
        tag("pre", report["summary"], class_=report["outcome"], id="verdict"),
        *_findings(report),
        *_split(report["ranks"]),
        *_charts(history, seconds, marks[-_MOST_MARKS:]),
        *_time_line(marks, seconds),
        *_ranks(report),
    ]
    head = tag("head", Markup(_HEAD), tag("title", title), tag("style", Markup(STYLE)))
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def _size_and_time(report: Report) -> str:
    if not report["ranks"]:
        return describe_time(report)
    hosts = wording.count(len({rank["host"] for rank in report["ranks"]} - {NOT_SEEN}), "host")
    return f"{wording.count(len(report['ranks']), 'worker')} on {hosts}, {describe_time(report)}"


def _findings(report: Report) -> Iterator[Markup]:
    found: list[SlowReport | FindingReport | HardwareReport]
    found = [*report["slow"], *report["findings"], *report["hardware"]]
    texts = [*dict.fromkeys(each["text"] for each in found), *report["notes"]]
    yield from (tag("pre", text) for text in texts[:3])
    if rest := texts[3:]:
        more = (tag("pre", text) for text in rest[-_MOST_FINDINGS:])
        yield tag("details", tag("summary", f"{len(rest):,} more"), *more)


def _split(ranks: Sequence[RankTime]) -> Iterator[Markup]:
    if not (groups := split.alike(ranks, most=12)):
        return
    yield tag("h2", "Where the time goes")
    yield table(["rank", ""], ([split.who(each.ranks), _bar(each.split)] for each in groups))
    measured = [name for name in split.HEADINGS if any(each.split[name] is not None for each in groups)]
    yield tag(
        "p", *(tag("span", tag("i", class_=name), split.HEADINGS[name]) for name in measured), class_="legend"
    )
    tops = split.busiest_lines(ranks, most=6)
    rows = (
        [f"{each.share:.0%}", split.HEADINGS[each.phase], split.who(each.ranks), each.location]
        for each in tops
    )
    yield table(["share", "phase", "rank", "top lines"], rows)


def _bar(shares: Mapping[str, float | None]) -> Markup:
    parts = []
    for name, share in shares.items():
        if not share:
            continue
        label = f"{share:.0%}" if share >= 0.05 else ""
        title = f"{split.HEADINGS[name]}: {share:.0%}"
        parts.append(tag("span", label, class_=name, style=f"width:{share:.1%}", title=title))
    return tag("div", *parts, class_="bar")


def _charts(history: History, seconds: float, marks: Sequence[Mark]) -> Iterator[Markup]:
    if not history.length:
        yield tag("p", "This run has no history of step time and memory.", class_="quiet")
    for measure, (heading, word) in _CHARTS.items():
        rows = history.series[measure]
        if any(any(row) for row in rows):
            chart = charts.ranks_over_time(rows, history.interval, seconds, word, marks)
            yield tag("section", tag("h2", heading), chart, id=measure)


def _time_line(marks: Sequence[Mark], seconds: float) -> Iterator[Markup]:
    if not (latest := marks[-_MOST_MARKS:]):
        return
    rows = [
        [
            wording.duration(each.began),
            wording.duration(each.ended - each.began) if each.ended > each.began else None,
            each.text,
        ]
        for each in latest
    ]
    count = wording.count(len(marks), "event")
    if len(latest) < len(marks):
        count += f", of which the latest {len(latest):,} are shown"
    listed = _folded(count, table(["after", "lasted", "event"], rows), len(rows))
    yield tag("section", tag("h2", "Time line"), charts.time_line(latest, seconds), listed, id="time-line")


def _ranks(report: Report) -> Iterator[Markup]:
    if report["tasks"]:
        yield joined([tag("h2", "Tasks"), tag("pre", task_table(report["tasks"], everything=True))])
    elif ranks := report["ranks"]:
        rows = (
            [
                each["rank"],
                each["host"],
                each["gpu"],
                "stopped" if each["stopped"] else each["exit_code"],
                each["steps"] and f"{each['steps']:,}",
                each["step_seconds"] and wording.duration(each["step_seconds"]),
                each["peak_memory"] and wording.size(each["peak_memory"]),
                each["peak_gpu_memory"] and wording.size(each["peak_gpu_memory"]),
            ]
            for each in ranks
        )
        listed = table(
            ["rank", "host", "GPU", "exit", "steps", "step", "most memory", "most GPU memory"], rows
        )
        yield joined([tag("h2", "Ranks"), _folded(wording.count(len(ranks), "rank"), listed, len(ranks))])
        if report["jobs"]:
            yield tag("pre", describe_jobs(report["jobs"]))


def _folded(summary: str, content: Markup, rows: int) -> Markup:
    return content if rows <= _MOST_OPEN_ROWS else tag("details", tag("summary", summary), content)
