"""Prints all that a worker is given, as one line of JSON."""

import json
import os
import socket
import sys

facts = {
    "argv": sys.argv,
    "path": sys.path,
    "python": sys.executable,
    "cwd": os.getcwd(),
    "host": socket.gethostname(),
}
print(json.dumps({**os.environ, **facts}))
