"""Loaded by each Python that has this folder on PYTHONPATH. It logs hosts, and blocks all but loopback."""

import os
import sys
from pathlib import Path


def audit(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    with Path(os.environ["HOSTS_LOG"]).open("a") as log:
        print(os.getpid(), host, file=log)
    if host != "127.0.0.1":
        raise PermissionError(f"a test tried to reach {host}")


sys.addaudithook(audit)
