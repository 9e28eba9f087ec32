"""Weights on disk: safetensors, under the names of the plain model."""

from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from abreast.errors import InputError, RunError
from abreast.runs.files import replacing


def save_weights(model: nn.Module, path: Path) -> None:
    # Copied, because safetensors refuses tied weights and a strict load wants every name.
    state = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in model.state_dict().items()
    }
    if any(tensor.isnan().any() for tensor in state.values()):
        raise RunError("Training diverged: the weights are no longer numbers. Try a lower --lr, or --clip 1.")
    try:
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(state))
    except OSError as error:
        raise RunError(f"Cannot save {path}: {error.strerror}.") from None


def load_weights(model: nn.Module, path: Path) -> None:
    try:
        model.load_state_dict(safetensors.torch.load_file(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from None
    except RuntimeError as error:
        first = str(error).splitlines()[1].strip()[:300]
        raise InputError(
            f"{path} does not fit the model, which must have changed since the run. {first}"
        ) from None
