"""The C++ compiler that builds our kernels."""

import os
import shlex
import shutil
import sys


def compiler() -> tuple[str, ...]:
    """Its command, if there is one. The kernels need the OpenMP that torch has on Linux, which is GCC's."""
    try:
        command = shlex.split(os.environ.get("CXX") or "g++")
    except ValueError:
        return ()
    return tuple(command) if sys.platform == "linux" and command and shutil.which(command[0]) else ()
