"""Reading a run's findings about speed."""

import re
import signal

from support import EXAMPLES

SLOW = EXAMPLES / "slow"


def await_finding(box, launch, headline):
    """Stops the job once the warning has come, and returns that finding from its report."""
    launch.wait_for(f"warning: {headline}", timeout=150)
    launch.signal(signal.SIGTERM)
    launch.wait()
    (found,) = [each for each in launch.report["findings"] if re.match(headline, each["text"])]
    assert found["text"].partition("\n")[0] in " ".join(box.run("report").out.split())
    return found


def kinds(launch):
    return [each["kind"] for each in launch.report["findings"]] + ["rank"] * len(launch.report["slow"])
