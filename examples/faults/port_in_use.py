"""One rank listens on a port that is taken."""

import socket

from setting import FAULTY, reduce

taken = socket.create_server(("127.0.0.1", 0))
for step in reduce():
    if FAULTY and step == 5:
        socket.create_server(taken.getsockname())  # culprit
