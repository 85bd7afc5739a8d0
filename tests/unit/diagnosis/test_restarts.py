"""The pause between restarts."""

from launcher.diagnosis import restarts


def test_the_pause_doubles_only_while_attempts_fail_to_train():
    def ended(seconds, trained):
        return restarts.Ended("failed", 1, "exit 1", seconds, int(trained > 0), False, trained)

    early, trained, long = ended(20, 0), ended(20, 15), ended(700, 0)
    assert [restarts.pause([early] * count) for count in (1, 2, 3, 4, 20)] == [0, 1, 2, 4, 60]
    assert restarts.pause([early, early, ended(20, 3)]) == 2
    assert restarts.pause([early, early, trained]) == restarts.pause([early, early, long]) == 0
    assert restarts.pause([early, early, trained, early]) == 1
