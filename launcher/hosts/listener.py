"""Who hears what the agents of a pool report."""

from launcher import protocol as p
from launcher.common import debuglog
from launcher.hosts.env import Say
from launcher.hosts.link import Link
from launcher.hosts.oneshot import QueryReply


class HostListener:
    """Shows the agents' warnings, and passes over the rest. That is enough for a pool that starts no workers."""

    def __init__(self, say: Say) -> None:
        self._say = say

    def on_report(self, link: Link, report: p.RunReport, frame: p.Frame) -> None:
        """Takes a report that is no answer to a request. `frame` has its time and its bytes."""
        if isinstance(report, p.Note | p.Shortage):
            self._say(f"{link.host.label}: {report.text}", "warning")
        elif isinstance(report, p.Debug):
            debuglog.debug(f"{link.host.label}: {report.text}")

    def on_query_reply(self, link: Link, reply: QueryReply) -> None:
        """Takes what an agent knew of the run when this launcher took it over."""

    def on_superseded(self, launcher_host: str) -> None:
        """Learns that another launcher has taken the run over."""
