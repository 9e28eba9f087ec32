"""Trying a model on two images, to learn its facts and to meet its faults before a run begins."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from abreast.data.user_code import blame
from abreast.errors import InputError
from abreast.models.catalogue import build
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.models.freeze import freeze
from abreast.models.winograd import suits_winograd
from abreast.recipe import Size

DEFAULT_SIZE = (224, 224)


def example_images(size: Size) -> Tensor:
    return torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))


def describe(spec: ModelSpec) -> ModelFacts:
    model, customs, has_weights = build(spec)
    size = spec.image_size or customs.get("image_size", DEFAULT_SIZE)
    example = example_images(size)
    values_an_image: list[int] = []
    operations: list[int] = []
    kept: dict[int, int] = {}

    def watch_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values_an_image.append(inputs[0][0, 0].numel())

    def watch_layer(layer: nn.Conv2d | nn.Linear, _: object, output: Tensor) -> None:
        # Two images, and two operations for each weight that an output has met. Backward is twice that.
        operations.append(output.numel() * layer.weight[0].numel() * (3 if output.requires_grad else 1))

    def watch_kept(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    try:
        freeze(model, spec.freeze, example)
        for module in model.modules():
            if isinstance(module, _BatchNorm) and module.training:
                module.register_forward_pre_hook(watch_norm)
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.register_forward_hook(watch_layer)
        with torch.autograd.graph.saved_tensors_hooks(watch_kept, lambda tensor: tensor):
            output = model(example)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{spec.name} fails on RGB images of {size[0]}x{size[1]}; --image-size sets another size. "
            + blame(spec.name, error)
        ) from None
    shape = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    if shape != (2, spec.classes):
        raise InputError(
            f"For 2 images and {spec.classes} classes {spec.name} must return scores of shape "
            f"(2, {spec.classes}), but it returns {shape}."
        )
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    return ModelFacts(
        customs=customs | {"image_size": size},
        has_weights=has_weights,
        parameter_bytes=sum(weights.values()),
        activation_bytes=sum(size for address, size in kept.items() if address not in weights) // 2,
        live_norm=bool(values_an_image),
        needs_pairs=1 in values_an_image,
        trained_bytes=sum(p.nbytes for p in model.parameters() if p.requires_grad),
        operations=sum(operations),
        takes_channels_last=_takes_channels_last(model, example),
        suits_winograd=any(map(suits_winograd, model.modules())),
    )


def _takes_channels_last(model: nn.Module, example: Tensor) -> bool:
    try:
        with torch.no_grad():
            model(example.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True
