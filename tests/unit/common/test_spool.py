"""The bounded queue of output."""

from launcher.common.spool import Spool


def test_a_spool_keeps_order_and_drops_only_its_oldest(tmp_path):
    for limit, folder, all_kept in [
        (64 << 20, tmp_path, True),
        (4 << 20, tmp_path, False),
        (64 << 20, "/absent", False),
    ]:
        spool = Spool(limit, str(folder))
        for number in range(2000):
            spool.push(number, bytes(10_000))
        kept = [key for key, _ in iter(spool.pop, None)]
        assert kept == list(range(kept[0], 2000))
        assert (kept[0] == 0) == all_kept != spool.take_dropped()
