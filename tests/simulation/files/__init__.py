"""Random sequences of launches, saves, crashes, lost hosts, edits, fetches and prunes, over real folders.

All of `launcher.transfer` is real. Stood in for are the connections, the agents' event loops and the workers.
"""
