"""Random numbers for the model that are the same on any device and in any memory format.

torch's are not: the CPU and CUDA have different generators, and both fill a tensor in memory order.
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

Fill = Callable[[Sequence[int], torch.device], Tensor]  # gives the values for a shape, on a device


def seed_everything(backend: Backend, seed: int) -> None:
    backend.seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draw_seeds(length: int) -> Tensor:
    """Draws on the CPU the 3 x `length` integers that `uniform` expands into `length`² random numbers."""
    generator = torch.default_generator  # naming it keeps `PortableRandom` from replacing this call
    return torch.randint(-(2**31), 2**31, (3, length), dtype=torch.int32, device="cpu", generator=generator)


class PortableRandom(TorchFunctionMode):
    """Computes dropout, stochastic depth, `rand`, `randn` and `randint` from `uniform`.

    `randperm` runs on the CPU. Rarer random functions, and calls with their own generator, are left to torch.
    """

    def __init__(self, backend: Backend, compiled: bool = False) -> None:
        super().__init__()
        self._device_type = backend.device.type
        self.device_seeds: Callable[[int], Tensor] = lambda n: backend.upload(backend.stage(draw_seeds(n)))
        # Streams and pinned memory cannot be part of a compiled graph.
        self._get_seeds = torch.compiler.disable(self._seeds) if compiled else self._seeds
        self._replacements: dict[Any, Callable[..., Tensor]] = {
            F.dropout: self._dropout,
            F.dropout2d: self._channel_dropout,
            torch.randperm: self._permutation,
            Tensor.bernoulli_: lambda x, p=0.5: x.copy_(self.uniform(x.shape, x.device) < p),
        }
        self._fills: dict[Any, Fill] = {
            torch.rand: self.uniform,
            torch.rand_like: self.uniform,
            torch.randn: self._normal,
            torch.randn_like: self._normal,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if func in self._replacements:
            return self._replacements[func](*args, **{k: v for k, v in kwargs.items() if k != "generator"})
        if fill := self._fill_for(func, args, kwargs):
            # Let torch interpret the arguments, then overwrite its numbers. Only its CPU generator has to be
            # rewound, and this runs for every call, so a whole `RandomState` would be wasteful.
            state = torch.default_generator.get_state()
            result = func(*args, **kwargs)
            torch.default_generator.set_state(state)
            result.detach().copy_(fill(result.shape, result.device))
            return result
        return func(*args, **kwargs)

    def _fill_for(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Fill | None:
        if func is torch.randint_like:
            bounds = args[1:]
        elif func is torch.randint and kwargs.get("device") is not None:  # or else the CPU draws it anyway
            bounds = args if "size" in kwargs else args[:-1]
        else:
            return self._fills.get(func)
        limits: list[int] = [0, *bounds, *(kwargs[name] for name in ("low", "high") if name in kwargs)]
        low, high = limits[-2:]
        return lambda shape, device: self._integers(low, high, shape, device)

    @contextlib.contextmanager
    def device_seeds_from(self, source: Callable[[int], Tensor]) -> Iterator[None]:
        """Replaces `device_seeds` for a while. A CUDA graph needs them at a fixed address."""
        previous = self.device_seeds
        self.device_seeds = source
        try:
            yield
        finally:
            self.device_seeds = previous

    def uniform(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Returns n uniform numbers in (0, 1), which the device expands from 3·√n that the CPU draws.

        They form a square whose entries are `odd[row] * seed[column] + offset[row]`, modulo 2³². So the
        entries of any row are independent, and so are those of any column.
        """
        count = math.prod(shape)
        seeds: Tensor = self._get_seeds(math.isqrt(count) + 1, device)
        bits = (seeds[0, :, None] | 1).mul(seeds[1]).add_(seeds[2, :, None]).flatten()[:count]
        return (bits >> 9).float().add_(2**22 + 0.5).mul_(2**-23).view(tuple(shape))

    def _seeds(self, length: int, device: torch.device) -> Tensor:
        return self.device_seeds(length) if device.type == self._device_type else draw_seeds(length)

    def _permutation(self, n: int, *, device: Any = None, **options: Any) -> Tensor:
        """Replaces `torch.randperm`, with which detectors sample their boxes."""
        return torch.randperm(n, device="cpu", **options).to(device)

    def _integers(self, low: int, high: int, shape: Sequence[int], device: torch.device) -> Tensor:
        """Joins three draws into 63 bits, so that a wide range is covered evenly too."""
        bits = self.uniform((3, *shape), device).mul_(2**21).long()
        return (bits[0] << 42 | bits[1] << 21 | bits[2]) % min(high - low, 2**63 - 1) + low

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
