"""What the launcher and the agent share. Runs on Python 3.9 and newer."""
