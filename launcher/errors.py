"""Errors that are meant for the user, and the exit codes that go with them."""

EXIT_REFUSED = 2
EXIT_UNREACHABLE = 69
EXIT_STALLED = 124


class LaunchError(Exception):
    """A problem that is shown as it stands, without a traceback."""

    exit_code = 1


class Refused(LaunchError):
    """Bad usage, a bad file, an impossible plan or a failed check. Nothing was started."""

    exit_code = EXIT_REFUSED


class Unreachable(LaunchError):
    """A host could not be reached, or was lost."""

    exit_code = EXIT_UNREACHABLE
