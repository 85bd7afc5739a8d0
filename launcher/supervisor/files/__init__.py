"""Moving a job's files between its hosts and this machine: `--share` and `launch fetch`."""
