import sys


def assert_same_weights(box, first, *others):
    """In a process of its own, so that pytest never imports torch."""
    code = """
import sys, torch
first, *others = [saved.get("model", saved) for saved in map(torch.load, sys.argv[1:])]
for other in others:
    torch.testing.assert_close(first, other)
"""
    box.spawn([sys.executable, "-c", code, first, *others]).wait(0)
