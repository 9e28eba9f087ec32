"""A would-be replica hands its pipes to the nursery, and stands in for the one that is forked there."""

import os
import sys

if sys.orig_argv[-2:-1] == ["abreast.engine.replica"] and "ABREAST_NURSERY" in os.environ:
    import json
    import socket

    heritage = {
        "folder": os.getcwd(),
        "cpus": [*os.sched_getaffinity(0)],
        "environment": {**os.environ},
        "path": sys.path,
        "arguments": sys.orig_argv[-2:],
    }
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["ABREAST_NURSERY"])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps(heritage).encode() + b"\n")
    connection.recv(1)
    os._exit(1)  # a replica never ends by itself
