"""`export --int8`: the file is quantized, close to the model on validation images, or else not written."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch
from helpers import abreast, refusal
from torch import nn

from abreast.config.errors import RunError
from abreast.config.outputs import Outputs
from abreast.engine import export as engine
from abreast.engine.messages import Export
from abreast.launcher.export import _own_dataset
from abreast.models.export import int8
from abreast.models.export.formats import Int8Check
from abreast.models.export.int8 import compare, quantize_onnx
from abreast.models.export.module import ExportModule
from abreast.models.export.writers import LoadedExport, load_onnx
from abreast.runs.folder import open_run


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def save_graph(nodes, input_shape, output_shape, weights):
    def tensor(name, shape):
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    graph = onnx.helper.make_graph(
        nodes,
        "model",
        [tensor("images", input_shape)],
        [tensor("logits", output_shape)],
        [onnx.numpy_helper.from_array(values.numpy(), name) for name, values in weights.items()],
        value_info=[tensor(name, values.shape) for name, values in weights.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")


@pytest.mark.slow
def test_a_convolutional_model_is_quantized_and_checked_on_all_validation_images(finished):
    run = Path(shutil.copytree(finished["run"], "run"))
    output = abreast("export", run, "--int8").stdout
    assert "on 21 validation images" in output
    assert "0.0% of the labels change" in output
    assert "times as fast as in fp32" in output
    path = run / "model.int8.onnx"
    assert "QuantizeLinear" in operators(path)
    assert path.stat().st_size < 0.8 * (run / "model.safetensors").stat().st_size
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    assert json.loads(metadata["abreast"])["int8"]
    assert load_onnx(path).forward(torch.zeros(5, 3, 32, 32))[0].shape == (5, 3)


def test_only_onnx_can_be_quantized(finished):
    assert "--format onnx" in refusal("export", finished["run"], "--int8", "--out", "model.pt2")


def test_linear_layers_are_quantized_without_images():
    weight = torch.randn(8, 64)
    node = onnx.helper.make_node("Gemm", ["images", "weight"], ["logits"], transB=1)
    save_graph([node], ["batch", 64], ["batch", 8], {"weight": weight})
    quantize_onnx(Path("model.onnx"), ())
    x = torch.randn(3, 64)
    (found,) = load_onnx(Path("model.onnx")).forward(x)
    assert "MatMulInteger" in operators("model.onnx")
    assert (found - x @ weight.T).norm() < 0.05 * found.norm()


@pytest.mark.parametrize("groups", [1, 4])
def test_rounding_the_weights_does_not_shift_an_output_channel(groups, monkeypatch):
    torch.manual_seed(0)
    weight = torch.randn(8, 64 // groups, 1, 1)
    weight[:, 0] = 100  # which leaves few levels for the others, and meets a channel that is always 0
    images = torch.rand(16, 64, 4, 4) * (torch.arange(64) % 16)[:, None, None]
    tensors = {"weight": weight, "bias": torch.ones(8), "identity": torch.eye(8)[:, :, None, None]}
    nodes = [
        onnx.helper.make_node("Conv", ["images", "weight", "bias"], ["hidden"], "first", group=groups),
        onnx.helper.make_node("Conv", ["hidden", "identity"], ["logits"], "last"),
    ]
    expected = torch.conv2d(images, weight, tensors["bias"], groups=groups)

    def shift():
        save_graph(nodes, ["batch", 64, 4, 4], ["batch", 8, 4, 4], tensors)
        quantize_onnx(Path("model.onnx"), images)
        (found,) = load_onnx(Path("model.onnx")).forward(images)
        return (found - expected).mean((0, 2, 3)).norm()

    corrected = shift()
    monkeypatch.setattr(int8, "_round_weights", lambda *_: None)
    assert corrected < 0.1 * shift()


def test_the_comparison_counts_changed_labels_and_times_both_files(monkeypatch):
    monkeypatch.setattr(int8, "time", SimpleNamespace(perf_counter=iter([0, 1, 1, 4, 4, 5, 5, 8]).__next__))
    module = ExportModule(nn.Identity(), Outputs(("a", "b")))
    original = LoadedExport("", lambda x: [x])
    shifted = LoadedExport("", lambda x: [x + torch.tensor([0.0, 0.25])])
    check = compare(module, original, shifted, torch.tensor([[1.0, 0.875], [1.0, 0.0]]))
    assert check == Int8Check(images=2, error=0.25, changed=0.5, speedup=3)


@pytest.mark.parametrize(
    "check", [Int8Check(9, 0.2, None, 2), Int8Check(9, 0.01, 0.1, 2), Int8Check(9, torch.nan, 0, 2)]
)
def test_a_file_that_changes_too_much_is_refused(finished, monkeypatch, check):
    for name in ("quantize_onnx", "load_onnx", "compare"):
        monkeypatch.setattr(engine, name, lambda *_: check)
    run = open_run(Path(finished["run"]))
    dataset = _own_dataset(run, lambda _: None)
    with pytest.raises(RunError, match=r"9 validation images.*Leave out --int8"):
        engine._quantize(Export(run, Path(), "onnx", Path(), dataset), dataset, None, None)
