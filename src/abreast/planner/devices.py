"""Which devices a command may use."""

from dataclasses import dataclass

from abreast.errors import InputError
from abreast.hardware.machine import Gpu, Machine

# Each replica holds a model, an optimizer and a Python of its own, so many cores work in groups.
MOST_CPU_REPLICAS = 16


@dataclass(frozen=True)
class Devices:
    gpus: tuple[Gpu, ...]  # none means the CPU
    count: int  # GPUs, or cores, or groups of cores
    memory: int  # of the smallest

    @property
    def noun(self) -> str:
        return "GPU" if self.gpus else "core"


def select_devices(wanted: str, machine: Machine) -> Devices:
    if wanted == "cpu" or (wanted == "auto" and not machine.gpus):
        count = min(machine.usable_cores, MOST_CPU_REPLICAS)
        return Devices((), count, machine.memory // count)
    if not machine.gpus:
        raise InputError(
            "torch sees no CUDA device. Check the driver, CUDA_VISIBLE_DEVICES and that torch is a "
            "CUDA build, or use --devices cpu."
        )
    gpus = machine.gpus
    if ":" in wanted:
        numbers = [int(number) for number in wanted.replace("cuda:", "").split(",")]
        if max(numbers) >= len(gpus) or len(set(numbers)) < len(numbers):
            raise InputError(
                f"--devices {wanted} must name different GPUs from cuda:0 to cuda:{len(gpus) - 1}."
            )
        gpus = tuple(gpus[number] for number in numbers)
    return Devices(gpus, len(gpus), min(gpu.memory for gpu in gpus))
