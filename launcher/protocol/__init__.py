"""What a launcher and an agent say to each other, and how. Every name here can be used as `protocol.Name`.

The records' annotations are types and not text, since `typing` would compile each text at every start.
"""

from launcher.protocol.commands import *  # noqa: F403
from launcher.protocol.facts import *  # noqa: F403
from launcher.protocol.files import *  # noqa: F403
from launcher.protocol.framing import *  # noqa: F403
from launcher.protocol.reports import *  # noqa: F403
from launcher.protocol.tags import Message as Message
