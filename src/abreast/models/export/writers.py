"""The writers of ONNX, torch.export and timm's format. Each also loads what it has written."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from abreast.config.errors import InputError
from abreast.kernels.torch_internals import save_timm_config
from abreast.models.adapter import ModelAdapter
from abreast.models.catalogue import is_timm_model
from abreast.models.export.description import INPUT_NAME
from abreast.models.export.formats import DESCRIPTION_KEY, Description
from abreast.models.export.module import ExportModule
from abreast.models.weights import host_copy
from abreast.runs.folder import RunFolder

OPSET = 18  # the oldest that torch writes without converting


class LoadedExport(NamedTuple):
    """An exported file, loaded in the runtime that it is meant for."""

    runtime: str
    forward: Callable[[Tensor], Any]


def write_onnx(module: ExportModule, example: Tensor, description: Description, path: Path) -> LoadedExport:
    program = torch.onnx.export(
        _trace(module, example, description),
        input_names=[INPUT_NAME],
        output_names=list(module.output_specs),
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
    for tensor, described in tensors:  # the dynamic axes get the names that the description uses
        for axis, name in enumerate(described["shape"]):
            if tensor.shape and not isinstance(tensor.shape[axis], int):
                tensor.shape = tensor.shape.copy()
                tensor.shape[axis] = name
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces, with local paths
    model.metadata_props[DESCRIPTION_KEY] = _json_text(description)
    model.doc_string = " ".join(description["preprocessing"]["steps"])
    program.save(path)
    _write_sidecar(path, description)
    return load_onnx(path)


def onnx_session(model: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would take the cores from another session that is timed against this one.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # only fatal errors
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_onnx(path: Path) -> LoadedExport:
    import onnxruntime

    session = onnx_session(path)
    return LoadedExport(
        f"onnxruntime {onnxruntime.__version__}",
        lambda images: list(map(torch.from_numpy, session.run(None, {INPUT_NAME: images.numpy()}))),
    )


def write_torch_program(
    module: ExportModule, example: Tensor, description: Description, path: Path
) -> LoadedExport:
    program = _trace(module, example, description)
    torch.export.save(program, path, extra_files={DESCRIPTION_KEY: _json_text(description)})
    _write_sidecar(path, description)
    return LoadedExport(f"torch {torch.__version__}", torch.export.load(path).module())


def _trace(module: ExportModule, example: Tensor, description: Description) -> torch.export.ExportedProgram:
    shape = description["input"]["shape"]
    dynamic = {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if isinstance(size, str)}
    return torch.export.export(module, (example,), dynamic_shapes=(dynamic,), strict=False)


def _json_text(description: Description) -> str:
    return json.dumps(description, indent=2)


def _write_sidecar(path: Path, description: Description) -> None:
    path.with_name(f"{path.name}.json").write_text(_json_text(description) + "\n")


_CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}


def check_suits_timm(run: RunFolder, adapter: ModelAdapter) -> None:
    """Refuses a run whose model timm could not rebuild from a config and weights."""
    if obstacle := adapter.timm_obstacle(run.outputs):
        cause = obstacle
    elif not is_timm_model(run.recipe.model.name):
        cause = f"{run.recipe.model.name} is not one of timm's models"
    elif run.recipe.image.has_preprocessing:
        cause = "timm's config cannot describe a --preprocessing pipeline"
    else:
        return
    raise InputError(f"timm could not load the model of {run.path}: {cause}. Use --format onnx or torch.")


def write_timm(module: ExportModule, example: Tensor, description: Description, path: Path) -> LoadedExport:
    """Writes the folder that `timm.create_model("local-dir:…", pretrained=True)` loads."""
    import timm

    model: Any = module.timm_model(example)
    preprocessing = description["preprocessing"]
    input_size = (preprocessing["channels"], *preprocessing["size"])
    # The config's entries on testing and on labels are about the weights that training began from.
    config = {key: x for key, x in model.pretrained_cfg.items() if not key.startswith(("test_", "label_"))}
    model.pretrained_cfg = config | {
        "input_size": input_size,
        "crop_mode": _CROP_MODES[preprocessing["fit"]],
        "crop_pct": preprocessing["centre"],
        **{key: preprocessing[key] for key in ("interpolation", "mean", "std")},
        "num_classes": len(module.labels),
        "custom_load": False,
    }
    path.mkdir()
    model_args = {"img_size": preprocessing["size"]} if config.get("fixed_input_size") else {}
    if preprocessing["channels"] != 3:
        model_args["in_chans"] = preprocessing["channels"]
    save_timm_config(model, str(path / "config.json"), {"label_names": list(module.labels)}, model_args)
    saved = json.loads((path / "config.json").read_text())
    saved["pretrained_cfg"]["input_size"] = input_size
    (path / "config.json").write_text(json.dumps(saved | {DESCRIPTION_KEY: description}, indent=2) + "\n")
    # Not by `save_file`, which would make a file that only its owner can read.
    (path / "model.safetensors").write_bytes(safetensors.torch.save(host_copy(model.state_dict())))
    loaded = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    return LoadedExport(f"timm {timm.__version__}", loaded)
