"""The replicas as a torch.distributed group, which listens on the loopback interface only."""

import datetime
import os
import socket
import sys
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from abreast.engine.pulse import Pulse
from abreast.errors import InputError
from abreast.plan import Plan

_HOST = "127.0.0.1"

# Watching for dead replicas is the launcher's job. One that waits for a slow download must not give up.
_PATIENCE = datetime.timedelta(days=1)


def open_meeting_place(port: int) -> tuple[dist.Store, int]:
    """Port 0 is any free one. Left to bind for itself, a store would listen on every interface."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(
            f"Cannot listen on port {port}: {cause}. Without --port a free one is used."
        ) from None
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _HOST,
        port,
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, port


class Group:
    def __init__(self, rank: int, plan: Plan, port: int, store: dist.Store | None, pulse: Pulse) -> None:
        self.rank, self.pulse = rank, pulse
        self.size = plan.replicas
        self.store = store or dist.TCPStore(_HOST, port, timeout=_PATIENCE)
        self._device = torch.device(plan.seats[rank].device)
        if self.size == 1:
            return
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
            "lo" if sys.platform == "linux" else "lo0"
        )
        # NCCL refuses two ranks on one card.
        nccl = self._device.type == "cuda" and len({seat.device for seat in plan.seats}) == self.size
        dist.init_process_group(
            "nccl" if nccl else "gloo",
            store=self.store,
            rank=rank,
            world_size=self.size,
            timeout=_PATIENCE,
            device_id=self._device if nccl else None,
        )

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def meet(self) -> None:
        """Nothing that follows on the device begins before every replica has got this far."""
        self.sum(torch.zeros(1, device=self._device))

    def sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            with self.pulse.waiting():
                dist.all_reduce(tensor)

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        if self.size > 1:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                with self.pulse.waiting():
                    dist.broadcast(dense, source)
                if not tensor.is_contiguous():
                    tensor.detach().copy_(dense)
