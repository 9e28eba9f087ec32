"""Ctrl-C and SIGTERM, while there is work to lose."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from abreast.engine.team import Team
from abreast.errors import StoppedError
from abreast.events import Listener, Note


@contextlib.contextmanager
def saving_before_leaving(team: Team, tell: Listener) -> Iterator[list[int]]:
    """Yields the signals that have come. A second Ctrl-C leaves at once."""
    received: list[int] = []

    def answer(number: int, _: object) -> None:
        if (received and number == signal.SIGINT) or not team.ask_to_stop():
            raise StoppedError("interrupted.", number)
        if not received:  # from another thread, since this one may have been in the middle of telling
            threading.Thread(target=tell, args=(Note("Saving, and then stopping."),), daemon=True).start()
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, answer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
