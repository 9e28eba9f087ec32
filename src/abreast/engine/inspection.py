"""The facts about a machine that only torch can tell."""

import dataclasses
import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.hardware.machine import Gpu, Machine, has_bf16_instructions
from abreast.models import winograd

LEAST_GAIN = 1.25  # on one convolution; less than this is lost in the rest of a model


def inspect(machine: Machine, look_for_gpus: bool) -> Machine:
    if look_for_gpus and torch.cuda.is_available():
        # Reading properties makes no context, so a card that stays idle is not touched.
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        gpus = (
            Gpu(n, card.name, card.total_memory, (card.major, card.minor)) for n, card in enumerate(cards)
        )
        return dataclasses.replace(machine, gpus=tuple(gpus))
    direct = functools.partial(F.conv2d, padding=1)
    to_beat = _seconds(direct, torch.float32) / LEAST_GAIN
    return dataclasses.replace(
        machine,
        fast_bf16=has_bf16_instructions() and _seconds(direct, torch.bfloat16) < to_beat,
        fast_winograd=_seconds(winograd.convolve, torch.float32) < to_beat,
    )


def _seconds(convolve: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> float:
    """Forward and backward through a convolution such as a ResNet has."""
    images, kernel = (
        torch.ones(shape, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()
        for shape in ((2, 128, 28, 28), (128, 128, 3, 3))
    )
    times = []
    for _ in range(5):
        began = time.thread_time()  # the other replicas are still starting, on the same cores
        convolve(images, kernel).sum().backward()
        times.append(time.thread_time() - began)
    return min(times)
