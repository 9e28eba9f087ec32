"""A frozen backbone as a function of its own, with batch norm folded into the convolutions."""

import copy

import torch
from torch import Tensor, nn

from abreast.models.freeze import classifier_layers


class _Tap(nn.Module):
    """Keeps what a layer is given. A hook would do, but the compiler does not notice hooks changing."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.inputs = torch.empty(0)

    def forward(self, inputs: Tensor) -> Tensor:
        self.inputs = inputs
        return self.layer(inputs)  # type: ignore[no-any-return]


class Backbone(nn.Module):
    """A private copy of a model, up to the input of its classifier. The original is what gets saved."""

    def __init__(self, model: nn.Module, classifier_name: str, example: Tensor) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False).eval()
        self.classifier_name = classifier_name
        self._lowered: dict[object, Backbone] = {}
        self._tap = _Tap(self.model.get_submodule(classifier_name))
        self.model.set_submodule(classifier_name, self._tap)
        self.example_features: Tensor = self(example)

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            self.model(images)
        return self._tap.inputs

    def head_of(self, model: nn.Module) -> nn.Module:
        return nn.Sequential(model.get_submodule(self.classifier_name), nn.Flatten())

    def lowered(self, dtype: torch.dtype) -> "Backbone":
        """A copy for mixed precision, which would otherwise convert these weights on every call.

        It is kept while the weights lie as they do, or the compiler would start again on a new one.
        """
        form = dtype, *((weight.device, weight.stride()) for weight in self.parameters())
        if form not in self._lowered:
            self._lowered.clear()
            lowered = copy.deepcopy(self)
            for module in lowered.modules():
                if type(module) in (nn.Conv2d, nn.Linear):
                    module.to(dtype)
            self._lowered[form] = lowered
        return self._lowered[form]


@torch.no_grad()
def split_off_backbone(model: nn.Module, example: Tensor) -> Backbone | None:
    """None if the model is not simply a backbone and then its classifier.

    Neither the split nor the folding is taken on trust: each must reproduce the model's output.
    """
    layers = classifier_layers(model, example)
    if len(layers) != 1 or not isinstance(layers[0], nn.Linear | nn.Conv2d):
        return None
    name = next(name for name, module in model.named_modules() if module is layers[0])
    try:
        backbone = Backbone(model, name, example)
    except AttributeError:  # the model reaches into its classifier
        return None
    features = backbone.example_features
    if not _agree(backbone.head_of(model)(features), model(example)):
        return None
    _fold_batch_norms(backbone, example)
    return backbone if _agree(backbone(example), features) else Backbone(model, name, example)


def _fold_batch_norms(backbone: Backbone, example: Tensor) -> None:
    """Finds the pairs by watching a forward pass, which works for models that cannot be traced."""
    last: list[tuple[nn.Conv2d, Tensor]] = []
    pairs: dict[nn.BatchNorm2d, nn.Conv2d] = {}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module).forward is nn.Conv2d.forward or type(module).__name__ == "Conv2dSame":
            assert isinstance(module, nn.Conv2d)
            last[:] = [(module, output)]
        elif (
            isinstance(module, nn.BatchNorm2d)
            and module.track_running_stats
            and last
            and inputs[0] is last[0][1]
        ):
            pairs[module] = last[0][0]

    hooks = [module.register_forward_hook(watch) for module in backbone.model.modules()]
    backbone(example)
    for hook in hooks:
        hook.remove()
    for name, norm in list(backbone.model.named_modules()):
        if isinstance(norm, nn.BatchNorm2d) and (conv := pairs.get(norm)):
            assert norm.running_mean is not None
            assert norm.running_var is not None
            conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            # timm keeps a norm's activation inside it, as a child.
            backbone.model.set_submodule(name, nn.Sequential(*norm.children()))


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    alike = isinstance(theirs, Tensor) and ours.shape == theirs.shape
    return alike and bool((ours - theirs).norm() <= 1e-3 * theirs.norm())
