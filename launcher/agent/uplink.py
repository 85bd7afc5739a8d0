"""The agent's end of the channel to its launcher, and what it keeps for a later one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from launcher import protocol as p
from launcher.common import debuglog
from launcher.common.pipe import Pipe
from launcher.common.spool import Spool
from launcher.common.timing import RunningClock
from launcher.protocol.channel import Channel, Lane

RECENT_OUTPUT_BYTES = 512 << 10
_SPOOL_BYTES = 64 << 20
_FRAME_OVERHEAD = 200
_STUCK_AFTER = 2.0
_DROPPED = "some output was dropped: the buffer filled up while the launcher was disconnected"


class Uplink:
    """Sends the agent's reports and receives its commands, over whichever stream leads to the launcher now."""

    def __init__(
        self,
        clock: RunningClock,
        spool_folder: str | None,
        on_command: Callable[[p.Frame], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the stream has closed, or messages were confirmed."""
        self._on_command = on_command
        self._on_change = on_change
        self.is_proven = False
        """Whether the launcher has answered on this very stream, and not given up on it half way."""
        self.history: list[bytes] = []
        """This attempt's frames of the kinds in `HISTORY`."""
        self.recent_output: deque[p.Frame] = deque()
        self._recent_bytes = 0
        self._clock = clock
        self._spool = Spool(_SPOOL_BYTES, spool_folder)
        self.channel = Channel(self._spool)
        self._pipe: Pipe | None = None
        self._answered = self._progressed = clock.now()

    @property
    def connected(self) -> bool:
        return self._pipe is not None and not self._pipe.closed

    @property
    def silence(self) -> float:
        """The age of the newest beat that was answered. Answers held up by an outage prove nothing."""
        return self._clock.now() - self._answered

    @property
    def congested(self) -> bool:
        """Whether workers should wait. They never wait for a launcher that is not reading at all."""
        return self._spool.nearly_full and self._clock.now() - self._progressed < _STUCK_AFTER

    def connect(self, pipe: Pipe, launcher_received: int | None = None) -> None:
        """Uses this stream from now on. `launcher_received` is given for all but the first."""
        self.disconnect()
        self._pipe = pipe
        self.is_proven = False
        pipe.on_data = self.receive
        if launcher_received is not None:
            self.channel.resume(launcher_received)
            self.signal(p.Attached(self.channel.received))
        self._flush()

    def disconnect(self) -> None:
        if self._pipe:
            self._pipe.close()

    def receive(self, data: bytes) -> None:
        """Takes the next bytes from the stream, or none at its end."""
        confirmed = self.channel.confirmed
        received = self.channel.received
        try:
            frames = self.channel.feed(data)
        except p.ProtocolError:
            debuglog.passed_over()
            frames = []
            self.disconnect()
        for frame in frames:
            if isinstance(frame.message, p.Ack):
                self.is_proven = True
                self._answered = max(self._answered, frame.message.stamp)
            else:
                self._on_command(frame)
        if self.channel.received > received:
            self.signal(p.Ack(self.channel.received))
        if self.channel.confirmed > confirmed:
            self._progressed = self._clock.now()
            self.report_drops()
        self._flush()
        if self.channel.confirmed > confirmed or not self.connected:
            self._on_change()

    def send(
        self, message: p.Report, payload: bytes = b"", lane: Lane = Lane.URGENT, request: int = 0
    ) -> None:
        frame = p.Frame(message, payload, request, self._clock.real())
        self.channel.send(frame, lane)
        if isinstance(message, p.HISTORY):
            self.history.append(p.encode(*frame))
        elif isinstance(message, p.Output):
            self._keep_recent(frame)
        self._flush()

    def signal(self, message: p.Report) -> None:
        """Writes a message past the channel: it is lost if the stream is."""
        if self._pipe:
            self._pipe.write(p.encode(message, at=self._clock.real()))

    def beat(self, beat: p.Beat) -> None:
        if self._pipe and (self._pipe.backlog == 0 or self.silence < _STUCK_AFTER):
            self.signal(beat)

    def report_drops(self) -> None:
        if self._spool.take_dropped():
            self.send(p.Note(_DROPPED))

    def _keep_recent(self, frame: p.Frame) -> None:
        self.recent_output.append(frame)
        self._recent_bytes += len(frame.payload) + _FRAME_OVERHEAD
        while self._recent_bytes > RECENT_OUTPUT_BYTES:
            self._recent_bytes -= len(self.recent_output.popleft().payload) + _FRAME_OVERHEAD

    def _flush(self) -> None:
        if (data := self.channel.take_outgoing()) and self._pipe:
            self._pipe.write(data)
