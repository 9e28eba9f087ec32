"""A slice's random draws, made the same on any device and in any memory layout.

torch's own are not: the CPU and CUDA have different generators, and both fill a tensor in memory order.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast.engine.backend import Backend


def seed_everything(backend: Backend, seed: int) -> None:
    backend.seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def host_draw(side: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, (3, side), dtype=torch.int32, device="cpu")


class PortableDraws(TorchFunctionMode):
    """Within it, dropout, stochastic depth, and uniform and normal noise come from `uniform`, and
    permutations from the host.

    Rarer draws, and those from a generator that the model brings itself, are left to torch.
    """

    def __init__(self, backend: Backend, compiled: bool = False) -> None:
        super().__init__()
        self.for_device: Callable[[int], Tensor] = lambda side: backend.upload(backend.stage(host_draw(side)))
        # Streams and pinning have no place in a graph.
        self._draw = torch.compiler.disable(self._host_draw) if compiled else self._host_draw
        self._replacements: dict[Any, Callable[..., Tensor]] = {
            F.dropout: self._dropout,
            F.dropout2d: self._channel_dropout,
            torch.randperm: self._permutation,
            Tensor.bernoulli_: lambda x, p=0.5: x.copy_(self.uniform(x.shape, x.device) < p),
        }
        self._fills: dict[Any, Callable[[Sequence[int], torch.device], Tensor]] = {
            torch.rand: self.uniform,
            torch.rand_like: self.uniform,
            torch.randn: self._normal,
            torch.randn_like: self._normal,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._replacements and "generator" not in kwargs:
            return self._replacements[func](*args, **kwargs)
        if func in self._fills and "generator" not in kwargs:
            # torch makes sense of the arguments. Its draw is thrown away, and must leave no trace.
            state = torch.default_generator.get_state()
            result = func(*args, **kwargs)
            torch.default_generator.set_state(state)
            result.detach().copy_(self._fills[func](result.shape, result.device))
            return result
        return func(*args, **kwargs)

    @contextlib.contextmanager
    def taken_from(self, source: Callable[[int], Tensor]) -> Iterator[None]:
        usual, self.for_device = self.for_device, source
        try:
            yield
        finally:
            self.for_device = usual

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """In (0, 1). The host draws only 3·√n numbers, and the device spreads them over a square.

        An entry is `odd[row] * drawn[column] + offset[row]`, wrapping round at 32 bits, so that the
        entries of any row are independent, and so are those of any column.
        """
        count = math.prod(shape)
        drawn: Tensor = self._draw(math.isqrt(count) + 1, device)
        bits = (drawn[0, :, None] | 1).mul(drawn[1]).add_(drawn[2, :, None]).flatten()[:count]
        return (bits >> 9).float().add_(2**22 + 0.5).mul_(2**-23).view(tuple(shape))

    def _host_draw(self, side: int, device: torch.device) -> Tensor:
        return host_draw(side) if device.type == "cpu" else self.for_device(side)

    def _permutation(self, n: int, *, device: Any = None, **options: Any) -> Tensor:
        """Detectors sample their boxes with it."""
        return torch.randperm(n, device="cpu", **options).to(device)

    def _normal(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return torch.special.ndtri(self.uniform(shape, device))  # type: ignore[no-any-return]

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return self._drop(x, x.shape, p, inplace) if training and p else x

    def _channel_dropout(
        self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        return self._drop(x, (*x.shape[:2], *[1] * (x.ndim - 2)), p, inplace) if training and p else x

    def _drop(self, x: Tensor, shape: Sequence[int], p: float, inplace: bool) -> Tensor:
        mask = (self.uniform(shape, x.device) >= p).to(x.dtype).mul_(1 / (1 - p) if p < 1 else 0)
        return x.mul_(mask) if inplace else x * mask
