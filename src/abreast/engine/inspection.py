"""The facts about a machine that only torch can tell."""

import dataclasses
import time

import torch
import torch.nn.functional as F

from abreast.hardware.machine import Gpu, Machine, has_bf16_instructions

LEAST_BF16_GAIN = 1.25  # below this, converting to and fro eats what the convolutions save


def inspect(machine: Machine, look_for_gpus: bool) -> Machine:
    if look_for_gpus and torch.cuda.is_available():
        # Reading properties makes no context, so a card that stays idle is not touched.
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        gpus = (
            Gpu(n, card.name, card.total_memory, (card.major, card.minor)) for n, card in enumerate(cards)
        )
        return dataclasses.replace(machine, gpus=tuple(gpus))
    fast_bf16 = has_bf16_instructions() and (
        _convolution_seconds(torch.float32) > LEAST_BF16_GAIN * _convolution_seconds(torch.bfloat16)
    )
    return dataclasses.replace(machine, fast_bf16=fast_bf16)


def _convolution_seconds(dtype: torch.dtype) -> float:
    images, kernel = (
        torch.ones(shape, dtype=dtype).to(memory_format=torch.channels_last).requires_grad_()
        for shape in ((8, 128, 14, 14), (128, 128, 3, 3))
    )
    times = []
    for _ in range(5):
        began = time.thread_time()  # the other replicas are still starting, on the same cores
        output = F.conv2d(images, kernel, padding=1)
        torch.autograd.grad(output, (images, kernel), output)
        times.append(time.thread_time() - began)
    return min(times)
