"""Hosts without a shared disk, and what `--share` keeps of them."""

import contextlib

APART = ("--cpu", "--workdir", "/run/job")


def set_apart(cluster):
    """Each host has a /run of its own."""
    for machine in cluster.nodes:
        machine.sh("mkdir /run/job")
    return cluster


def kept_by(launch):
    """The contents of the launcher's copies."""
    contents = []
    for path in launch.folder.glob("launch-share/[0-9a-f]*"):
        with contextlib.suppress(FileNotFoundError):  # a newer one has just replaced it
            contents.append(path.read_bytes())
    return contents
