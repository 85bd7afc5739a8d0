"""The mover, between two folders on this machine."""

import asyncio
import os
import random

import pytest

from launcher import protocol as p
from launcher.errors import HostError
from launcher.transfer.mover import Move, Unreadable, local_files, move

CONTENT = random.Random(0).randbytes(5 * p.FILE_PIECE_BYTES + 1)


@pytest.fixture
def copy(tmp_path):
    """Copies from/model to to/model. `meddle` may change each piece on its way."""
    for name in ("from", "to"):
        (tmp_path / name).mkdir()
    (tmp_path / "from/model").write_bytes(CONTENT)

    async def copy(meddle=None):
        async with local_files(str(tmp_path / "from")) as source, local_files(str(tmp_path / "to")) as target:
            (entry,) = (await source.ask(p.ListShared(["model"], []), p.SharedFiles)).entries
            if meddle:
                pieces = source.read
                source.read = lambda files: (await meddle(piece) async for piece in pieces(files))
            await move(source, target, [Move(entry, entry)])
            await target.ask(p.PlaceFiles([], [entry], []), p.Placed)

    return copy


def test_a_file_is_on_the_disk_before_it_gets_its_name(copy, tmp_path, monkeypatch):
    flushed, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (flushed.append(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd))
    )
    asyncio.run(copy())
    assert [os.path.basename(path)[:13] for path in flushed] == [p.PART_PREFIX, "to"]
    assert (tmp_path / "to/model").read_bytes() == CONTENT
    assert (tmp_path / "to/model").stat().st_mtime_ns == (tmp_path / "from/model").stat().st_mtime_ns


def test_a_piece_that_is_damaged_on_the_way_replaces_nothing(copy, tmp_path):
    async def flip(piece):
        return piece._replace(data=piece.data[::-1])

    (tmp_path / "to/model").write_text("whole")
    with pytest.raises(HostError, match="checksums differ"):
        asyncio.run(copy(flip))
    assert {path.name: path.read_text() for path in (tmp_path / "to").iterdir()} == {"model": "whole"}


def test_a_file_that_changes_while_it_is_read_is_not_placed(copy, tmp_path):
    async def rewrite(piece):
        os.truncate(tmp_path / "from/model", 1)
        return piece

    os.truncate(tmp_path / "from/model", 20 << 20)  # more than is under way at once
    with pytest.raises(Unreadable, match="changed"):
        asyncio.run(copy(rewrite))
    assert not os.listdir(tmp_path / "to")


def test_a_cancelled_copy_leaves_nothing_and_cannot_reach_the_next(copy, tmp_path):
    async def cancel_and_copy():
        is_halfway = asyncio.Event()

        async def stall(piece):
            if piece.offset > 2 * p.FILE_PIECE_BYTES:
                is_halfway.set()
                await asyncio.Future()
            return piece._replace(data=bytes(len(piece.data)))

        first = asyncio.create_task(copy(stall))
        await is_halfway.wait()
        first.cancel()
        await asyncio.gather(first, copy(), return_exceptions=True)

    asyncio.run(cancel_and_copy())
    assert {path.name: path.read_bytes() for path in (tmp_path / "to").iterdir()} == {"model": CONTENT}
