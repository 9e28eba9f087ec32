"""Weights on disk: safetensors, under the names of the plain model."""

from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from abreast.errors import InputError, RunError
from abreast.runs.files import replacing

Tensors = dict[str, Tensor]


def host_copy(tensors: Mapping[str, Tensor]) -> Tensors:
    """Also unties tied weights: safetensors refuses those, and a strict load wants every name."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def filed_under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def taken_from(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {
        name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")
    }


def save_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    copied = host_copy(weights)
    if any(tensor.isnan().any() for tensor in copied.values()):
        raise RunError("Training diverged: the weights are no longer numbers. Try a lower --lr, or --clip 1.")
    try:
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(copied))
    except OSError as error:
        raise RunError(f"Cannot save {path}: {error.strerror}.") from None


def read_tensors(path: Path) -> Tensors:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from None


def load_weights(model: nn.Module, path: Path) -> None:
    """From a file of weights, or from a checkpoint, whose moving averages are what gets scored."""
    tensors = read_tensors(path)
    try:
        model.load_state_dict(taken_from("model", tensors) or tensors)
        model.load_state_dict(taken_from("average", tensors), strict=False)
    except RuntimeError as error:
        raise changed_model(path, str(error).splitlines()[1].strip()[:300]) from None


def changed_model(path: Path, how: str) -> InputError:
    return InputError(f"{path} does not fit the model, which must have changed since the run. {how}")
