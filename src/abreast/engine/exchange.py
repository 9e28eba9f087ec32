"""Ways to leave every replica with the total of all replicas' sums.

Each meets the others before it moves data, so that the ledger can tell waiting from exchanging.
"""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from abreast.engine.sums import Sums
from abreast.engine.worker import Worker
from abreast.errors import RunError
from abreast.hardware.shared_memory import SharedArray
from abreast.ledger import Stopwatch

BUCKET_BYTES = 16 * 2**20


class Exchange:
    """A replica that is alone has nothing to exchange. The others override some of these moments."""

    def __init__(self, worker: Worker, watch: Stopwatch) -> None:
        self._worker, self._group, self._watch = worker, worker.group, watch
        self.sums = Sums(worker.model, self._allocate)

    def before_last_slice(self) -> None:
        """The next backward pass is this replica's last of the step."""

    def after_turn(self, turn: int) -> None:
        """Each replica has computed one more slice, if one was left for it."""

    def finish(self) -> None:
        """Afterwards `sums` holds the total."""

    def _allocate(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=self._worker.backend.dtype, device=self._worker.backend.device)

    def _wait_for_peers(self) -> None:
        with self._watch.phase("peers"):
            self._group.meet()


class SharedMemory(Exchange):
    """The sums lie side by side in memory that all can reach, and each replica totals one stretch."""

    def _allocate(self, count: int) -> Tensor:
        group = self._group
        shape = (group.size, -(-count // 1024) * 1024)
        dtype = np.float64 if self._worker.backend.dtype == torch.float64 else np.float32
        if group.leads:
            self._memory = SharedArray(shape, dtype)
            group.store.set("sums", self._memory.path)
        else:
            self._memory = SharedArray(shape, dtype, group.store.get("sums").decode())
        everyone = torch.from_numpy(self._memory.array)
        self._stretches = everyone.tensor_split(group.size, dim=1)[group.rank].unbind()
        return everyone[group.rank, :count]

    def finish(self) -> None:
        self._wait_for_peers()
        with self._watch.phase("exchange"):
            total, *others = self._stretches
            for stretch in others:
                total.add_(stretch)
            for stretch in others:
                stretch.copy_(total)
            self._group.meet()


class AllReduce(Exchange):
    """Sends each bucket of gradients as soon as it is complete, while the backward pass goes on."""

    def __init__(self, worker: Worker, watch: Stopwatch) -> None:
        super().__init__(worker, watch)
        self._buckets: list[tuple[Tensor, set[Tensor]]] = []
        start, members = 0, set[Tensor]()
        for parameter, end in self.sums.gradient_ends.items():
            members.add(parameter)
            if (end - start) * self.sums.flat.itemsize >= BUCKET_BYTES:
                self._buckets.append((self.sums.flat[start:end], members))
                start, members = end, set()
            parameter.register_post_accumulate_grad_hook(self._gradient_is_ready)
        self._rest = self.sums.flat[start:]  # with the loss and the statistics, which come last
        self._ready: set[Tensor] | None = None
        self._sent: list[dist.Work] = []

    def before_last_slice(self) -> None:
        self._ready = set()

    def finish(self) -> None:
        self._ready = None
        while len(self._sent) < len(self._buckets):  # held up by a parameter that got no gradient here
            self._send_next()
        self._wait_for_peers()
        with self._watch.phase("exchange"):
            self._group.sum(self._rest)
            while self._sent:
                self._sent.pop().wait()

    def _gradient_is_ready(self, parameter: Tensor) -> None:
        if self._ready is None:
            return
        if parameter in self._ready:
            raise RunError(
                "A parameter got two gradients in one backward pass, and the first may already be on its "
                "way to the other replicas. Give torch.utils.checkpoint use_reentrant=False."
            )
        self._ready.add(parameter)
        # Strictly in order, because all replicas must send the same bucket at the same time.
        while len(self._sent) < len(self._buckets) and self._buckets[len(self._sent)][1] <= self._ready:
            self._send_next()

    def _send_next(self) -> None:
        self._sent.append(dist.all_reduce(self._buckets[len(self._sent)][0], async_op=True))


class InOrder(Exchange):
    """Adds the slices one by one in their own order, so that who computed them leaves no trace."""

    def __init__(self, worker: Worker, watch: Stopwatch) -> None:
        super().__init__(worker, watch)
        self._total = torch.zeros_like(self.sums.flat)
        self._received = torch.zeros_like(self.sums.flat)

    def after_turn(self, turn: int) -> None:
        self._wait_for_peers()
        with self._watch.phase("exchange"):
            slices_left = len(self._worker.recipe.slices) - turn * self._group.size
            for rank in range(min(self._group.size, slices_left)):
                part = self.sums.flat if rank == self._group.rank else self._received
                self._group.broadcast([part], rank)
                self._total.add_(part)
            self.sums.flat.zero_()

    def finish(self) -> None:
        with self._watch.phase("exchange"):
            self.sums.flat.copy_(self._total)
            self._total.zero_()


EXCHANGES = {"none": Exchange, "shared-memory": SharedMemory, "all-reduce": AllReduce, "in-order": InOrder}
