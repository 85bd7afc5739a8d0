"""Following a log while it is shortened."""

import re
import time

from launcher.record import log_times, logs


def test_following_a_log_across_its_shortening_repeats_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LOG_LIMIT", 800)
    path, lines = tmp_path / "log", [b"line %d\n" % n for n in range(300)]
    unwritten = list(lines)

    def may_grow():
        with path.open("ab") as file:
            file.writelines(unwritten[:7])
        del unwritten[:7]
        if path.stat().st_size > 800:
            logs.shorten(str(path))
        return bool(unwritten)

    path.touch()
    assert b"".join(logs.read_log(str(path), None, may_grow)) == b"".join(lines)
    assert b"missing" in path.read_bytes()


def test_timestamps_follow_a_log_that_was_shortened(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LOG_LIMIT", 8000)
    (tmp_path / "logs").mkdir()
    with open(path := str(tmp_path / "logs/all.log"), "wb") as log:
        for number in range(1000):
            if number % 10 == 0:
                log_times.note(path, log.tell(), 10**9 + number)
            log.write(b"%09d\n" % number)
    logs.shorten(path)
    lines = re.findall(
        r"(?m)^(.{19}) (\d+)$", b"".join(logs.read_log(path, None, lambda: False, True)).decode()
    )
    assert 300 < len(lines) < 500 and lines[-1][1] == "000000999"
    for stamp, number in lines:
        assert time.mktime(time.strptime(stamp, "%Y-%m-%d %H:%M:%S")) == 10**9 + int(number) // 10 * 10
