"""The process that looks after one host's workers. Runs on Python 3.9 and newer."""
