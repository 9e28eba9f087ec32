"""Detectors by name: four kinds on any timm backbone, and torchvision's own with their COCO weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, fcos, retinanet
from torchvision.ops import MultiScaleRoIAlign

from abreast.errors import InputError, did_you_mean
from abreast.models.detecting import adapt
from abreast.models.facts import DETECTORS, TORCHVISION_DETECTORS, ModelSpec
from abreast.models.from_timm import Built, build_timm
from abreast.models.pyramid import Pyramid
from abreast.recipe import Choices

_ASPECTS = (0.5, 1.0, 2.0)
_TRAINED_WITHOUT_EPSILON = ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn")


def _anchors(smallest: float, levels: int, scales: int, aspects: tuple[float, ...]) -> nn.Module:
    sizes = tuple(
        tuple(smallest * 2 ** (level + n / scales) for n in range(scales)) for level in range(levels)
    )
    anchors: nn.Module = anchor_utils.AnchorGenerator(sizes, (aspects,) * levels)
    return anchors


def _fcos(body: nn.Module, classes: int) -> Any:
    head = fcos.FCOSHead(96, 1, classes, num_convs=2)
    return detection.FCOS(
        Pyramid(body, 96, 1), classes, anchor_generator=_anchors(8, 4, 1, (1.0,)), head=head
    )


def _faster_rcnn(body: nn.Module, classes: int) -> Any:
    return detection.FasterRCNN(
        Pyramid(body, 128, 1),
        rpn_anchor_generator=_anchors(32, 4, 2, _ASPECTS),
        rpn_pre_nms_top_n_train=1000,
        rpn_post_nms_top_n_train=500,
        rpn_post_nms_top_n_test=300,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 7, 2),
        box_head=faster_rcnn.TwoMLPHead(128 * 7 * 7, 512),
        box_predictor=faster_rcnn.FastRCNNPredictor(512, classes),
        box_batch_size_per_image=128,
    )


def _retinanet(body: nn.Module, classes: int) -> Any:
    head = retinanet.RetinaNetHead(128, 9, classes, norm_layer=lambda channels: nn.GroupNorm(32, channels))
    return detection.RetinaNet(
        Pyramid(body, 128, 2), classes, anchor_generator=_anchors(32, 5, 3, _ASPECTS), head=head
    )


def _ssd(body: nn.Module, classes: int) -> Any:
    anchors = anchor_utils.DefaultBoxGenerator([[2, 3]] * 5, min_ratio=0.1, max_ratio=0.9)
    head = detection.ssd.SSDHead([128] * 5, anchors.num_anchors_per_location(), classes)
    return detection.ssd.SSD(Pyramid(body, 128, 2), anchors, (320, 320), classes, head=head)


class _Kind(NamedTuple):
    make: Callable[[nn.Module, int], Any]
    side: int
    fit: str = "keep"


_KINDS = {
    "fcos": _Kind(_fcos, 320),
    "fasterrcnn": _Kind(_faster_rcnn, 512),
    "retinanet": _Kind(_retinanet, 512),
    "ssd": _Kind(_ssd, 320, "squash"),
}


def build_detector(spec: ModelSpec, own: nn.Module | None) -> Built:
    """Class 0 is the background, as in torchvision. `own` is what the user's function has made."""
    if own is None and spec.name in _KINDS:
        built = _on_timm(spec, _KINDS[spec.name])
    elif own is None:
        model = _of_torchvision(spec)
        built = Built(model, _customs_of(model), has_weights=True)
    elif isinstance(own, detection.FasterRCNN | detection.FCOS | detection.RetinaNet | detection.ssd.SSD):
        built = Built(own, _customs_of(own))
    else:
        raise InputError(
            f"To detect, {spec.name} must return torchvision's FasterRCNN, RetinaNet, FCOS or SSD."
        )
    adapt(built.module)
    return built._replace(customs=built.customs | {"centre": 1.0, "interpolation": "bilinear"})


def _on_timm(spec: ModelSpec, kind: _Kind) -> Built:
    size = spec.image_size or (kind.side, kind.side)
    body, customs, has_weights = build_timm(spec.backbone, spec.pretrained, size, (), features_only=True)
    config: Any = body.pretrained_cfg
    fit = "squash" if config.get("fixed_input_size") else kind.fit
    return Built(kind.make(body, spec.outputs + 1), customs | {"image_size": size, "fit": fit}, has_weights)


def _of_torchvision(spec: ModelSpec) -> Any:
    known = [
        name for name in torchvision.models.list_models(detection) if name.startswith(TORCHVISION_DETECTORS)
    ]
    if spec.name not in known:
        close = did_you_mean(spec.name, [*known, *DETECTORS])
        raise InputError(f"There is no detector named {spec.name!r}.{close}")
    model = torchvision.models.get_model(spec.name, weights_backbone=None, num_classes=spec.outputs + 1)
    if spec.pretrained:
        _load_coco(model, spec.name)
    return model


def _load_coco(model: nn.Module, name: str) -> None:
    """All but the layers that have an output for each class."""
    try:
        weights = torchvision.models.get_model_weights(name).DEFAULT
        saved = weights.get_state_dict(progress=False, check_hash=True, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"The COCO weights of {name} are not on this machine and cannot be fetched "
            f"({type(error).__name__}). Check the network; or start from a backbone alone, with --model "
            "fasterrcnn --backbone resnet50."
        ) from None
    own = model.state_dict()
    new = [key for key, tensor in saved.items() if key in own and own[key].shape != tensor.shape]
    saved.update({key: own[key] for key in new})
    model.load_state_dict(saved)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d) and name in _TRAINED_WITHOUT_EPSILON:
            assert norm.running_var is not None
            with torch.no_grad():  # so that with its epsilon it computes what it did without
                norm.weight.mul_((1 + norm.eps / norm.running_var.clamp(min=1e-30)).sqrt())


def _customs_of(model: Any) -> Choices:
    own = model.transform
    size = own.fixed_size[::-1] if own.fixed_size else (own.min_size[-1], own.max_size)
    fit = "squash" if own.fixed_size else "keep"
    return {"image_size": tuple(size), "fit": fit, "mean": tuple(own.image_mean), "std": tuple(own.image_std)}
