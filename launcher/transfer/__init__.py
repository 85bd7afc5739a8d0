"""Moving files between machines, and knowing who wrote them: `--sync`, `--share`, `launch fetch` and `prune --copies`.

Nothing here knows how a host is reached. `host/` has the parts that run on the hosts.
"""
