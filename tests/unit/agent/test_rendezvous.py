"""The size limit of Horovod's rendezvous store."""

import tracemalloc

import pytest

from launcher.agent.network import rendezvous


@pytest.mark.parametrize(
    "requests",
    [
        lambda n: [("PUT", f"/{n:01000}/k")],
        lambda n: [("PUT", f"/s/{n}")],
        lambda n: [("PUT", f"/{n:01000}/k"), ("DELETE", f"/{n:01000}/k")],
        lambda n: [("DELETE", f"/global/{n % 4000:01000}")],
    ],
    ids=["long scopes", "tiny entries", "emptied scopes", "long members"],
)
def test_everything_in_the_store_counts_towards_its_cap(monkeypatch, requests):
    monkeypatch.setattr(rendezvous, "_MAX_STORE_BYTES", 1 << 20)
    store = rendezvous.KeyValueStore({"global": 4096})
    tracemalloc.start()
    try:
        for n in range(20_000):
            for method, path in requests(n):
                store.handle(method, path, b"")
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_full_store_has_room_again_when_its_members_are_connected(monkeypatch):
    monkeypatch.setattr(rendezvous, "_MAX_STORE_BYTES", 1 << 20)
    store, value = rendezvous.KeyValueStore({"global": 2}), bytes(600_000)
    assert [store.handle("PUT", f"/global/{rank}", value)[0] for rank in (0, 0, 1)] == [200, 200, 413]
    for rank, then in [(0, 200), (0, 200), (1, 404)]:
        store.handle("DELETE", f"/global/{rank}", b"")
        assert store.handle("GET", "/global/0", b"")[0] == then
    assert store.handle("PUT", "/global/1", value)[0] == 200
