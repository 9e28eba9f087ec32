"""A run's model as anyone would have it: plain, on the CPU, in fp32 and in eval mode."""

from pathlib import Path

from torch import nn

from abreast.models.catalogue import Maker, build
from abreast.models.facts import ModelSpec
from abreast.models.weights import load_weights
from abreast.runs.folder import Run


def trained_model(run: Run, weights: Path, make: Maker | None = None) -> nn.Module:
    """`weights` is what `run.weights` gives."""
    model = build(ModelSpec.of(vars(run.recipe), run.outputs.width), make).module.float()
    load_weights(model, weights)
    return model.eval()
