"""Imports a module that only some hosts have. Name it as the argument."""

import importlib
import sys

from setting import reduce

importlib.import_module(sys.argv[1])  # culprit
for _ in reduce():
    pass
