"""The process that does for a Python call what the command's own does for a command.

So signals, locks and random generators of the caller are left alone, and nothing outlives the call.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from abreast import api
from abreast.engine.orders import Done
from abreast.errors import InputError, RunError, StoppedError
from abreast.events import Finished, Listener
from abreast.hardware.child import Link
from abreast.hardware.membership import Cluster, membership_in
from abreast.plan import Pins
from abreast.recipe import Choices

ORPHAN_SECONDS = 60.0  # to save in, should the caller die


def _train(choices: Choices, pins: Pins, path: Path | None, accept: bool, tell: Listener) -> Finished:
    member = membership_in(os.environ, Cluster().wait)
    return api.train(choices, pins, path, tell, member=member, accept_changed_data=accept)


def _resume(changes: Choices, pins: Pins, path: Path, accept: bool, tell: Listener) -> Finished:
    member = membership_in(os.environ, Cluster().wait)
    return api.resume(path, changes, pins, tell, member=member, accept_changed_data=accept)


JOBS: dict[str, Callable[..., Any]] = {
    "train": _train,
    "resume": _resume,
    "evaluate": api.evaluate,
    "calibrate": api.calibrate,
    "predict": lambda *given, **options: [found.answer for found in api.predict(*given, **options)],
    "export": api.export,
    "report": lambda *given, **options: bool(api.report(*given, **options)),
}


def main() -> None:
    link = Link(ORPHAN_SECONDS)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    job, arguments, options = link.orders.get()
    try:
        link.send(Done(JOBS[job](*arguments, link.send, **options)))
    except InputError as error:
        link.send(error)
    except (RunError, StoppedError) as error:
        link.send(RunError(str(error)))
    except Exception:
        link.send(RunError(traceback.format_exc()))
    os._exit(0)  # a thread still reads the pipe


if __name__ == "__main__":
    main()
