"""Stand-in GPUs: the one thing in these tests that is not real."""

import shlex
import subprocess
import tempfile
from pathlib import Path

from support import need_programs
from support.disks import mount_for_launches

NOT_SUPPORTED, GPU_IS_LOST, UNKNOWN = 3, 15, 999  # NVML's error codes
HANGS, CRASHES = -1, -2  # in place of a code


def build_nvml(folder, *flags):
    need_programs("cc")
    source = Path(__file__).with_name("standin_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", folder / "libnvidia-ml.so.1"], check=True)
    return folder


def gpu(uuid, /, used=0, pid=0, kind="gpu", total=16384, **settings):
    """A line for `set_gpus`. standin_nvml.c lists the settings, such as `memory=NOT_SUPPORTED`."""
    return f"{kind} {uuid} {total} {used} {pid}" + "".join(f" {k}={v}" for k, v in settings.items())


def set_gpus(folder, *lines):
    """`folder` is a sandbox's root, or a cluster machine's folder."""
    (folder / "gpus.new").write_text("".join(f"{line}\n" for line in lines))
    (folder / "gpus.new").rename(folder / "gpus")


def show_hardware(box, files):
    """Later launches see only these devices. `files` maps paths in /sys or /dev to text, or to a link's Path."""
    root = Path(tempfile.mkdtemp(dir=box.root))
    kept = ("null", "zero", "urandom", "shm")
    for folder in ("sys/class", "sys/bus", "sys/devices", "dev/shm"):
        (root / folder).mkdir(parents=True)
    for name, content in {**{f"/dev/{name}": "" for name in kept[:-1]}, **files}.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_text(f"{content}\n")
    place = shlex.quote(str(root))
    mounts = [f"mount --bind /dev/{name} {place}/dev/{name}" for name in kept]
    mounts += [f"mount --rbind {place}/{folder} /{folder}" for folder in ("sys", "dev")]
    mount_for_launches(box, " && ".join(mounts))
