"""The two ways in which a command ends badly. Each carries one message, shown without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A wrong call or bad input (exit status 2). The message names the cause and the remedy."""


class RunError(Exception):
    """The work failed although the call was right (exit status 1)."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about a misspelt name, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(close)}?" if close else ""
