"""The table of ranks in `launch status`."""

from rich.cells import cell_len

from launcher.render import status


def test_512_ranks_fold_into_a_screen_with_the_odd_one_first():
    row = dict.fromkeys(["steps_per_second", "waiting_share", "gpu_busy"], 1) | {"memory": 1, "gpu_memory": 1}
    rows = [
        row | {"rank": n, "host": f"node{n // 8}", "gpu": n % 8, "state": "waiting", "last_line": "x"}
        for n in range(512)
    ]
    rows[77]["state"] = "missing"
    assert [status.cells(group)[:4] for group in status.fold(rows, 20)] == [
        ["77", "node9", "5", "missing"],
        ["0-76,78-511", "64 hosts", "0-7", "waiting"],
    ]
    assert [len(status.fold(rows[:n], 20)) for n in (20, 80)] == [20, 11]
    wide = [row | {"host": f"ip-172-31-200-1{row['host']}.internal", "last_line": "宽" * 99} for row in rows]
    for n in (3, 20, 80, 512):
        lines = status.rank_table(wide[:n], 80, 20)
        assert len(lines) <= 22 and max(map(cell_len, lines)) <= 80 and "宽" * 10 in "".join(lines)
