"""A model as a graph in a file: ONNX, or torch.export's own. Each writer returns the file, read back."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.models.deployed import Deployed
from abreast.models.description import INPUT
from abreast.models.exported import DESCRIPTION_KEY, Description

OPSET = 18  # the oldest that torch writes without converting


class ReadBack(NamedTuple):
    runtime: str
    forward: Callable[[Tensor], Any]


def write_onnx(module: Deployed, example: Tensor, description: Description, path: Path) -> ReadBack:
    import onnxruntime

    program = torch.onnx.export(
        _traced(module, example, description),
        input_names=[INPUT],
        output_names=list(module.outputs),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program
    model = program.model
    tensors = zip(
        [*model.graph.inputs, *model.graph.outputs],
        [description["input"], *description["outputs"]],
        strict=True,
    )
    for tensor, described in tensors:
        for axis, name in enumerate(described["shape"]):
            if tensor.shape and not isinstance(tensor.shape[axis], int):
                tensor.shape = tensor.shape.copy()
                tensor.shape[axis] = name
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    model.metadata_props[DESCRIPTION_KEY] = _text(description)
    model.doc_string = " ".join(description["preprocessing"]["steps"])
    program.save(path)
    _write_beside(path, description)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return ReadBack(
        f"onnxruntime {onnxruntime.__version__}",
        lambda images: list(map(torch.from_numpy, session.run(None, {INPUT: images.numpy()}))),
    )


def write_program(module: Deployed, example: Tensor, description: Description, path: Path) -> ReadBack:
    program = _traced(module, example, description)
    torch.export.save(program, path, extra_files={DESCRIPTION_KEY: _text(description)})
    _write_beside(path, description)
    return ReadBack(f"torch {torch.__version__}", torch.export.load(path).module())


def _traced(module: Deployed, example: Tensor, description: Description) -> torch.export.ExportedProgram:
    shape = description["input"]["shape"]
    free = {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if isinstance(size, str)}
    return torch.export.export(module, (example,), dynamic_shapes=(free,), strict=False)


def _text(description: Description) -> str:
    return json.dumps(description, indent=2)


def _write_beside(path: Path, description: Description) -> None:
    path.with_name(f"{path.name}.json").write_text(_text(description) + "\n")
