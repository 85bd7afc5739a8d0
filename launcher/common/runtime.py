"""This user's private folder on this host's own disk, for locks, sockets and claims."""

from __future__ import annotations

import fcntl
import functools
import os
import stat

from launcher.common import debuglog


@functools.cache
def runtime_dir() -> str:
    """The same in every session, which is why neither TMPDIR nor XDG_RUNTIME_DIR has a say."""
    override = os.environ.get("LAUNCH_RUNTIME_DIR")
    if override:
        bases = [override]
    else:
        bases = [f"{top}/launcher-{os.getuid()}" for top in ("/tmp", "/var/tmp", "/dev/shm")]
    failure = OSError()
    for base in bases:
        try:
            # Named by host too, since containers may share /tmp.
            return private_dir(os.path.join(private_dir(base), os.uname().nodename[:48]))
        except OSError as error:
            failure = error
    raise failure


def restore_runtime_dir() -> None:
    """Makes the folder again, after someone has wiped it."""
    private_dir(os.path.dirname(runtime_dir()))
    private_dir(runtime_dir())


def touch(*paths: str) -> None:
    """Keeps cleaners of old temporary files away from a run that lasts for weeks."""
    for path in paths:
        with debuglog.suppress(OSError):
            os.utime(path)


def private_dir(path: str) -> str:
    os.makedirs(path, 0o700, exist_ok=True)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to someone else")
    if status.st_mode & 0o077:
        os.chmod(path, 0o700)
    return path


def runtime_path(name: str) -> str:
    return os.path.join(runtime_dir(), name)


def hold_lock(path: str, kind: int = fcntl.LOCK_EX) -> int:
    """The lock lasts until every copy of the returned descriptor is closed, so a crash releases it."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(fd, kind)
    return fd


def is_locked(path: str) -> bool | None:
    """None when that cannot be told."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        debuglog.passed_over()
        return None
    return False


def remove(*paths: str) -> None:
    for path in paths:
        with debuglog.suppress(OSError):
            os.unlink(path)
