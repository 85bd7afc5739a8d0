"""When to look at the workers, and what to say about what was seen."""

from dataclasses import dataclass

from launcher import wording
from launcher.common.protocol import Message
from launcher.watch import pace, stacks, stall_text
from launcher.watch.events import Examined, Progress, Recovered, Stalled
from launcher.watch.ledger import Ledger
from launcher.watch.stall import Snapshot, Stall, diagnose

_FIRST_REMINDER = 600.0
_FIRST_PROGRESS_RECORD = 5.0


@dataclass
class _Episode:
    """One stall, from its discovery to its end."""

    operation: object
    habit: object
    """Who was waited for and where: a checkpoint has the same in every epoch."""
    began: float
    speak_at: float
    spoken: bool = False


class Watchdog:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._warning = ledger.settings.stall_warning
        self._timeout = ledger.settings.stall_timeout
        self._threshold = min(self._warning, self._timeout or self._warning)
        self._pace = pace.Pace()
        self._window_ends = ledger.began + pace.WINDOW
        self._record_at = ledger.began + _FIRST_PROGRESS_RECORD
        self._cleared: dict[int, int] = {}  # the marks at which a quiet rank was found to wait for nobody
        self._retry_at: dict[int, float] = {}  # for the ranks that did not answer the last look
        self._look_at = 0.0
        self._excused_until = 0.0
        self._episode: _Episode | None = None
        self._habits: dict[object, float] = {}

    def excuse(self, now: float) -> None:
        """Time up to now was spent in a debugger, and is no stall."""
        self._excused_until = now

    def wants_a_look(self, now: float) -> bool:
        if now < max(self._look_at, self._excused_until + self._threshold) or self._ledger.settings.tasks:
            return False
        return self._episode is not None or any(
            now - status["changed"] >= self._threshold
            and status["marks"] != self._cleared.get(rank, 0)
            and now >= self._retry_at.get(rank, 0)
            for rank, status in self._ledger.statuses.items()
        )

    def tick(self, now: float) -> list[Message]:
        findings: list[Message] = []
        if now >= self._window_ends and not self._ledger.settings.tasks:
            self._window_ends = now + pace.WINDOW
            findings += self._pace.close_window(self._ledger.statuses)
        if now >= self._record_at and self._ledger.statuses:
            self._record_at = now + max(_FIRST_PROGRESS_RECORD, (now - self._ledger.began) / 5)
            findings.append(
                Progress([[rank, _figures(each)] for rank, each in self._ledger.statuses.items()])
            )
        return findings

    def examine(self, now: float, seen: Examined) -> list[Message]:
        """The snapshots go into the record only with a finding that rests on them."""
        snapshots = self._ledger.snapshots(seen, now, longest_quiet=now - self._excused_until)
        stall = diagnose(snapshots, self._ledger.plan.world_size, self._threshold)
        # Looking costs the workers little, and the launcher in proportion to their number.
        self._look_at = now + max(min(1.0, self._threshold / 2), len(snapshots) / 400)
        if stall is None:
            self._cleared |= {
                rank: s["marks"] for rank, s in snapshots.items() if _is_quiet(s, self._threshold)
            }
            unseen = [rank for rank in self._ledger.statuses if "marks" not in snapshots.get(rank, {})]
            self._retry_at = dict.fromkeys(unseen, now + self._threshold)
            # A backend's timeout also ends a wait, and so does a waiting rank that can no longer be seen.
            troubled = any(each.get("raised") or each.get("handling") for each in snapshots.values())
            troubled |= any(rank not in snapshots for rank in unseen)
            return [] if troubled else self.end_episode(now)

        lead = stall.waits[0]
        habit = tuple(stall.culprits), stacks.place(snapshots[lead.waiting[0]])
        operation = habit, [snapshots[rank]["marks"] for rank in lead.waiting[:1]]
        findings: list[Message] = []
        began = now - stall.seconds
        if self._episode is None or self._episode.operation != operation:
            goes_on = self._episode is not None and began < self._episode.began + self._threshold
            findings += [] if goes_on else self.end_episode(now)
            self._episode = _Episode(
                operation, habit, began, max(self._threshold, 3 * self._habits.get(habit, 0))
            )
        ending = self._reason_to_end(stall)
        if ending or stall.seconds >= self._episode.speak_at:
            details = stall_text.describe_stacks(stall, snapshots)
            details += "" if ending else "\n" + stall_text.describe_outlook(stall, self._timeout)
            text = stall_text.describe_stall(stall, snapshots, self._ledger.plan)
            is_news = not (ending and self._episode.spoken)
            findings += [seen, Stalled(text, details if is_news else "", stall.culprits, ending)]
            self._episode.spoken, self._episode.speak_at = True, max(_FIRST_REMINDER, 2 * stall.seconds)
        return findings

    def end_episode(self, now: float) -> list[Message]:
        episode, self._episode = self._episode, None
        if episode is None:
            return []
        lasted = now - episode.began
        self._habits[episode.habit] = max(lasted, self._habits.get(episode.habit, 0))
        return [Recovered(lasted)] if episode.spoken else []

    def _reason_to_end(self, stall: Stall) -> str:
        if stall.proven_for is not None and stall.proven_for >= self._warning:
            return "The job was ended, since it could not go on."
        if self._timeout is not None and stall.seconds >= self._timeout:
            return f"The job was ended at --stall-timeout ({wording.duration(self._timeout)})."
        return ""


def _is_quiet(snapshot: Snapshot, threshold: float) -> bool:
    return bool(snapshot.get("quiet", 0) >= threshold and not snapshot.get("operations"))


def _figures(status: Snapshot) -> dict[str, object]:
    return {key: status[key] for key in ("steps", "step_seconds", "sampled", "waited")}
