"""For how long a rank has stood in a wait for its device. It is all that is seen of a hang where no recorder tells."""

from __future__ import annotations

from ..system import now
from ..waiting import fetches_from_device

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..live import FrameCopy
    from .device import Device


def seconds_waited(device: Device, frame: FrameCopy, still: float) -> float:
    """`still` is for how long the thread has been seen at one instruction, which a busy loop may be too."""
    if locked := device.locked_for():
        return min(still, locked)
    if (stood := device.stood_for()) is not None:
        return min(still, stood)
    # The wait may be for a stream that we do not know, or for another maker's device.
    if frame.f_code.co_name == "synchronize" or (not device.can_be_asked and fetches_from_device(frame)):
        return min(still, now() - device.advanced_at)
    return 0.0
