"""Who gets the first signal when a watched command is stopped."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from launcher.agent.workers.stop_choice import Candidate, choose

RANK = Candidate(1, is_python=True, handles=frozenset([SIGINT]))
OWN_SESSION = RANK._replace(is_in_the_foreground=False)
SAVES_ON_SIGTERM = RANK._replace(handles=frozenset([SIGTERM]))
SAVES_ON_SIGUSR1 = RANK._replace(handles=frozenset([SIGUSR1]))
IN_THE_BACKGROUND = RANK._replace(ignores=frozenset([SIGINT]))
LAUNCHER = Candidate(2, is_python=True, handles=frozenset([SIGINT, SIGTERM]))
DRIVER = Candidate(3, is_python=True, handles=frozenset([SIGINT]))
SHELL = Candidate(4, is_shell=True)
TRAPS = SHELL._replace(handles=frozenset([SIGTERM]))


@pytest.mark.parametrize(
    ("line", "asked_by", "signum", "pids"),
    [
        ([SAVES_ON_SIGTERM, LAUNCHER, TRAPS], SIGINT, SIGTERM, {1}),
        ([RANK, LAUNCHER], None, SIGTERM, {1}),
        ([SAVES_ON_SIGUSR1, TRAPS], SIGINT, SIGTERM, {4}),
        ([SAVES_ON_SIGUSR1, SHELL], SIGTERM, SIGTERM, {1}),
        ([RANK, TRAPS], SIGTERM, SIGTERM, {1}),
        ([RANK, DRIVER, SHELL], SIGINT, SIGINT, {1, 3}),
        ([RANK, SHELL, DRIVER], SIGINT, SIGINT, {1, 3, 4}),
        ([OWN_SESSION, LAUNCHER, SHELL], SIGINT, SIGINT, {2}),
        ([IN_THE_BACKGROUND, SHELL], SIGINT, SIGTERM, {1}),
        ([RANK, LAUNCHER, DRIVER], SIGTERM, SIGTERM, {2}),
        ([RANK, DRIVER], SIGTERM, SIGTERM, {1}),
    ],
)
def test_the_signal_goes_to_whoever_will_save(line, asked_by, signum, pids):
    assert choose([line], asked_by) == (signum, pids)
