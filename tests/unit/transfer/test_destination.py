"""Fetched files are written only inside the target folder, and only if complete."""

import hashlib
import os

import pytest

from launcher.transfer.destination import Destination, Obstacle
from launcher.transfer.mover import Piece


def entry(name):
    return {"path": name, "kind": "file", "size": 1, "mtime_ns": 1, "mode": 0o644, "link": None, "stamp": ""}


def piece(name):
    return Piece(entry(name), 0, b"x", hashlib.sha256(b"x").hexdigest()[:32])


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../out", "", ".", "a//b", "door/out", "a\0b"])
def test_no_name_leads_out_of_the_target(tmp_path, name):
    target = tmp_path / "target"
    target.mkdir()
    os.symlink(tmp_path, target / "door")
    destination = Destination(str(target), overwrite=True)
    for attempt in (
        lambda: destination.start_of(name, entry(name)),
        lambda: destination.write(name, piece(name)),
    ):
        with pytest.raises(Obstacle):
            attempt()
    assert os.listdir(tmp_path) == ["target"] and os.listdir(target) == ["door"]


def test_a_link_is_replaced_and_never_written_through(tmp_path):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "target").mkdir()
    os.symlink("../precious", tmp_path / "target/model")
    Destination(str(tmp_path / "target"), overwrite=True).write("model", piece("model"))
    assert (tmp_path / "precious").read_text() == "mine" and (tmp_path / "target/model").read_text() == "x"


def test_a_damaged_part_from_an_earlier_try_is_not_taken(tmp_path):
    whole = entry("model") | {"size": 2}
    destination = Destination(str(tmp_path), overwrite=False)
    destination.write("model", Piece(whole, 0, b"?"))
    destination.pause()
    assert destination.start_of("model", whole) == 1
    with pytest.raises(Obstacle, match="checksums differ"):
        destination.write("model", Piece(whole, 1, b"b", hashlib.sha256(b"ab").hexdigest()[:32]))
    assert not os.listdir(tmp_path)
