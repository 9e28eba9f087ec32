"""Quantizing an exported ONNX file to int8 with ONNX Runtime, and comparing it with the original."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.config.errors import InputError
from abreast.models.export.description import INPUT_NAME
from abreast.models.export.formats import Int8Check
from abreast.models.export.module import ExportModule
from abreast.models.export.writers import LoadedExport, onnx_session

# What ONNX Runtime can keep in int8 from one convolution to the next.
_BETWEEN_CONVOLUTIONS = ["Conv", "Add", "Relu", "Clip", "MaxPool", "Concat"]
_WEIGHT_LEVELS = 64  # on each side of zero, under `reduce_range`
_IMAGES_FOR_MEANS = 16


def quantize_onnx(path: Path, images: Iterable[Tensor]) -> None:
    """Quantizes the file in place: its linear layers or its convolutions, whichever have more weights.

    Linear layers find their inputs' range as they run. Convolutions need it fixed, and get it from `images`.
    """
    import onnx
    from onnxruntime import quantization

    model = onnx.load(path)
    # The quantizer transposes weights, and would leave their shapes here as they were.
    del model.graph.value_info[:]
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}

    def weights_in(*kinds: str) -> int:
        return sum(sizes.get(node.input[1], 0) for node in model.graph.node if node.op_type in kinds)

    # Without `reduce_range`, sums overflow on x86 processors that lack VNNI.
    options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if weights_in("MatMul", "Gemm") > weights_in("Conv"):
        quantization.quantize_dynamic(model, path, ["MatMul"], **options)
        return
    inner = _before_a_convolution(model.graph)
    if not (convolutions := [node for node in inner if node.op_type == "Conv"]):
        raise InputError("The model has too few convolutions or linear layers for int8. Leave out --int8.")
    if not (feeds := [{INPUT_NAME: image[None].numpy()} for image in images]):
        raise InputError("--int8 is calibrated on the run's training images, and none of them can be read.")
    _round_weights(model, convolutions, feeds[:: -(-len(feeds) // _IMAGES_FOR_MEANS)])
    batches = iter(feeds)
    quantization.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        op_types_to_quantize=_BETWEEN_CONVOLUTIONS,
        nodes_to_quantize=[node.name for node in inner],
        activation_type=quantization.QuantType.QUInt8,
        **options,
    )


def _round_weights(model: Any, convolutions: Sequence[Any], feeds: Sequence[dict[str, Any]]) -> None:
    """Rounds the weights as the quantizer would, and corrects each bias for the mean effect of that.

    Activations are mostly positive, so rounding errors shift a whole output channel, and the shifts add up
    over the layers. This is the bias correction of Nagel et al. (2019).
    """
    from onnx import numpy_helper

    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    uses = Counter(name for node in model.graph.node for name in node.input)
    # A bias that several nodes share, as in a detector's heads, cannot suit all of their inputs.
    unshared = {name for name in tensors if uses[name] == 1}
    nodes = [node for node in convolutions if len(node.input) == 3 and unshared.issuperset(node.input[1:])]
    for node, means in zip(nodes, _input_means(model, nodes, feeds), strict=True):
        weight, bias = (numpy_helper.to_array(tensors[name]) for name in node.input[1:])
        rows = weight.reshape(*weight.shape[:2], -1)  # output channel, input channel within the group, tap
        steps = np.abs(rows).max((1, 2), keepdims=True).clip(min=1e-30) / _WEIGHT_LEVELS
        rounded = np.rint(rows / steps) * steps
        by_group = means.reshape(-1, rows.shape[1])
        shifts = ((rows - rounded).sum(2) * by_group.repeat(len(rows) // len(by_group), 0)).sum(1)
        for name, values in zip(node.input[1:], (rounded.reshape(weight.shape), bias + shifts), strict=True):
            tensors[name].CopyFrom(numpy_helper.from_array(values, name))


def _input_means(model: Any, nodes: Sequence[Any], feeds: Sequence[dict[str, Any]]) -> list[Any]:
    """Returns the mean of each input channel of each of the `nodes`."""
    import onnx

    if not (names := [f"mean of input {number}" for number in range(len(nodes))]):
        return []
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    for node, name in zip(nodes, names, strict=True):
        probe.graph.node.append(onnx.helper.make_node("GlobalAveragePool", node.input[:1], [name]))
        probe.graph.output.add(name=name)
    session = onnx_session(probe.SerializeToString())
    by_node = zip(*(session.run(names, feed) for feed in feeds), strict=True)
    return [np.concatenate(means).mean(0).ravel() for means in by_node]


def _before_a_convolution(graph: Any) -> list[Any]:
    """Returns the nodes that some convolution depends on. The last layers and postprocessing stay in fp32."""
    needed: set[str] = set()
    found = []
    for node in reversed(graph.node):
        if is_needed := not needed.isdisjoint(node.output):
            found.append(node)
        if is_needed or node.op_type == "Conv":
            needed.update(node.input)
    return found


def compare(
    module: ExportModule, original: LoadedExport, quantized: LoadedExport, images: Iterable[Tensor]
) -> Int8Check:
    """Runs and times both files on each image. Labels are what the file gives, or else its largest logits."""

    def timed(file: LoadedExport, image: Tensor) -> tuple[dict[str, Tensor], float]:
        began = time.perf_counter()
        outputs = file.forward(image[None].contiguous())
        return dict(zip(module.output_specs, outputs, strict=True)), time.perf_counter() - began

    errors, changes, speedups = [], [], []
    for image in images:
        (found, seconds), (expected, fp32_seconds) = timed(quantized, image), timed(original, image)
        speedups.append(fp32_seconds / seconds)
        numbers = (name for name in expected if name not in ("labels", "scores") or "logits" not in expected)
        errors.append(
            torch.stack([module.error(found[name], expected[name]).double() for name in numbers]).max()
        )
        if "labels" in expected:
            changes.append((found["labels"] != expected["labels"]).double().mean())
        elif "logits" in expected:
            changes.append((found["logits"].argmax(1) != expected["logits"].argmax(1)).double().mean())
    if not errors:
        raise InputError("--int8 is checked on the run's validation images, and none of them can be read.")
    changed = float(torch.stack(changes).mean()) if changes else None
    return Int8Check(len(errors), float(torch.stack(errors).mean()), changed, statistics.median(speedups))
