"""`ModelAdapter`: all that this package knows of a task. Each task's is in tasks/NAME/model.py."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from abreast.config.errors import InputError
from abreast.config.outputs import Outputs
from abreast.config.overrides import RecipeOverrides, overrides_of
from abreast.config.sections import Size
from abreast.data.dataset import Dataset
from abreast.models.base import BuiltModel, ModelFactory
from abreast.models.catalogue import build
from abreast.models.export.module import ExportModule
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.models.nested import main_output
from abreast.models.weights import load_weights
from abreast.runs.folder import RunFolder


class ModelAdapter:
    """How a task builds, inspects, freezes, loads and exports its model.

    The defaults suit a model that gives one logit for each class. An adapter has no state.
    """

    # Whether the shapes within a training step depend on the images, so it cannot be compiled whole.
    has_dynamic_shapes: ClassVar[bool] = False
    # How many outputs come before those of the data's own classes, such as one for the background.
    reserved_outputs: ClassVar[int] = 0

    # Building

    def build(self, spec: ModelSpec, factory: ModelFactory | None = None) -> BuiltModel:
        """Builds the model. A `factory` stands in for the user's function that `spec.name` refers to."""
        return build(spec, factory)

    def initialiser(self, model: nn.Module, spec: ModelSpec, outputs: Outputs) -> nn.Module:
        """What sets a new model's weights from training images, if it is an `InitFromData`."""
        return model

    def backbone(self, model: nn.Module) -> nn.Module | None:
        """The submodule that `--freeze backbone` freezes. None means everything but the classifier."""
        return None

    def entry_point(self, model: nn.Module) -> nn.Module:
        """The module that a `Task` gets as its `forward`."""
        return model

    def enter_training_mode(self, model: nn.Module) -> None:
        """Called once, before any layer is frozen."""
        model.train()

    # Inspecting it before a run

    def inspect(self, spec: ModelSpec, settings: RecipeOverrides, dataset: Dataset) -> ModelFacts:
        """Builds the model and runs it. By default that is on noise, through the four methods below."""
        from abreast.models.inspection import inspect_model  # which imports this module

        return inspect_model(spec, self)

    def example_size(self, size: Size, defaults: RecipeOverrides) -> Size:
        """The image size to profile the model at. The costs are scaled to `size` by area."""
        return size

    def fixed_cost_stage(self, model: nn.Module) -> nn.Module | None:
        """The submodule, if any, from which on the cost of a forward pass does not depend on the area."""
        return None

    def fixed_shape_modules(self, model: nn.Module) -> tuple[str, ...]:
        """With `has_dynamic_shapes`, the submodules that can be compiled, once for each shape of slice."""
        return ()

    def run_example(self, model: nn.Module, images: Tensor) -> Any:
        """Runs a forward pass as training would, with made-up targets if the model takes any."""
        return model(images)

    def check_output(self, spec: ModelSpec, images: Tensor, output: Any) -> None:
        """Refuses a model whose `run_example` gave an output that the task's loss cannot take."""
        check_vectors(spec, images, output, kind="scores", given=f"{spec.outputs} classes")

    # Loading weights

    def trailing_outputs(self, key: str) -> int:
        """How many outputs come after the data's own classes in the tensor `key`, as "no object" may."""
        return 0

    def split_by_output(self, model: nn.Module, key: str, tensor: Tensor, outputs: int) -> Tensor:
        """A view of `tensor`, which is for the model's `key`, with its first axis split by output."""
        return torch.unflatten(tensor, 0, (outputs, -1))

    def load_trained(self, run: RunFolder, weights: Path, factory: ModelFactory | None = None) -> nn.Module:
        """A run's model on the CPU, in fp32 and in eval mode. `weights` is the file that the run gives."""
        model = self.build(ModelSpec.of(overrides_of(run.recipe), run.outputs.width), factory).module.float()
        load_weights(model, weights, without_loss=True)
        return model.eval()

    def add_postprocessing(self, model: nn.Module, run: RunFolder) -> None:
        """Changes the model that `abreast.load` returns, if its raw outputs would mean nothing to a user."""

    # Exporting

    def export_module(self, model: nn.Module, run: RunFolder) -> ExportModule:
        """The trained model with the task's postprocessing, as it is to be traced."""
        return ExportModule(model, run.outputs)

    def timm_obstacle(self, outputs: Outputs) -> str | None:
        """Why timm's format cannot hold the task's model, as a clause for a message. None if it can."""
        return None


def check_vectors(spec: ModelSpec, images: Tensor, output: Any, *, kind: str, given: str) -> None:
    """Refuses an output that is not one vector for each image. `kind` and `given` are for the message."""
    output, expected = main_output(output), (len(images), spec.outputs)
    found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    if found != expected:
        raise InputError(
            f"For {len(images)} images and {given} {spec.name} must return {kind} of shape {expected}, "
            f"but it returns {found}."
        )
