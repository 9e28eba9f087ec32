"""The objects that a Python caller has given, on their way to every process that works for the call."""

import pickle
from typing import Any

from abreast.hardware.shared_memory import SharedArray


class Parcel(dict[str, SharedArray]):
    """Pickles, by what each is for. They lie once in memory, and never in a file of the run."""

    def open(self, role: str) -> Any:
        """A new copy each time."""
        return pickle.loads(self[role].array.data)


# This process's. It stays empty in the caller's own, where calls may overlap.
HELD = Parcel()
