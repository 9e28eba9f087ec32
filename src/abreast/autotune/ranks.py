"""Gives every rank the options that rank 0 has chosen.

The ranks talk through the store of the script's process group. A collective of ours could be mistaken for one
of the script's, and would hang if a rank took fewer steps.
"""

import json
import time
from collections.abc import Sequence

import torch.distributed as dist

from ..kernels.torch_internals import default_store
from .option import Option

WAIT_SECONDS = 10.0  # for rank 0 to end a step whose backward pass it has begun
SETTLED_INTERVAL = 50  # steps between two exchanges, once the trials are over


class Ranks:
    def __init__(self) -> None:
        is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.rank = dist.get_rank() if is_distributed else 0
        self.world_size = dist.get_world_size() if is_distributed else 1
        self._next_exchange = 0
        self._begun = 0  # the last step that rank 0 has told the others of

    @property
    def _store(self) -> "dist.Store | None":
        """Is not kept, since its keys would then outlive the group, and mislead the script's next one."""
        is_connected = self.world_size > 1 and dist.is_initialized()
        return dist.PrefixStore("abreast", default_store()) if is_connected else None

    def exchanges_after(self, step: int) -> bool:
        """A rank that trains on after its group is destroyed keeps the options that it has."""
        return step >= self._next_exchange and (not self.rank or dist.is_initialized())

    def share_failures(self, options: Sequence[Option]) -> None:
        """An option that has failed on one rank is dropped by all."""
        if not self._store:
            return
        for option in options:
            key = f"failure of {option.name}"
            if self.rank and option.failure:
                self._store.set(key, f"on rank {self.rank}, {option.failure}")
            elif not (self.rank or option.failure) and self._store.check([key]):
                option.fail(self._store.get(key).decode())

    def begin_backward(self, step: int) -> None:
        """Tells the other ranks that rank 0 takes this step too, before their gradients can be averaged."""
        if not self.rank and self._begun < step and step >= self._next_exchange and self._store:
            self._begun = self._store.add("begun", step - self._begun)  # `set` would not wait for the store

    def announce(self, step: int, names: frozenset[str], is_settled: bool) -> None:
        if self._store:
            interval = SETTLED_INTERVAL if is_settled else 1
            self._next_exchange = step + interval
            self._store.set("options", json.dumps([step, interval, sorted(names)]))

    def follow(self, step: int) -> frozenset[str]:
        """Returns rank 0's latest options. Waits for them only if rank 0 is in the same step."""
        assert self._store
        its_step, interval, names = 0, 1, []
        is_in_step = step == 1 or self._store.add("begun", 0) >= step
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            if self._store.check(["options"]):
                its_step, interval, names = json.loads(self._store.get("options"))
            if its_step >= step or not is_in_step or time.monotonic() > deadline:
                self._next_exchange = step + interval
                return frozenset(names)
            time.sleep(0.001)
