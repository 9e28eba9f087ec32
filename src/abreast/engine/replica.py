"""A replica's process: `python -m abreast.engine.replica LOCAL_RANK`. The launcher is on stdin and stdout."""

import sys
import warnings

from abreast.config.errors import InputError, RunError
from abreast.engine.messages import Response
from abreast.hardware.child import ParentConnection
from abreast.hardware.process import keep_freed_memory, long_lived_objects


def main() -> None:
    local_rank = int(sys.argv[1])
    launcher = ParentConnection()
    warnings.filterwarnings("ignore", module="PIL")  # a corrupt image is reported with its path instead
    keep_freed_memory(2**28)  # until a plan sets the amount, so that trials run as training will
    # This takes seconds, so it comes after connecting, which ends this process if the launcher dies.
    with long_lived_objects():
        from abreast.engine.server import ReplicaServer

    server = ReplicaServer(local_rank, launcher.send)
    while True:
        request = launcher.requests.get()
        try:
            launcher.send(Response(server.handle(request)))
        except (InputError, RunError) as error:
            launcher.send(error)
        except Exception as error:
            # The process stays alive, so that its peers wait rather than fail with errors of their own.
            launcher.send(server.explain(error))


if __name__ == "__main__":
    main()
