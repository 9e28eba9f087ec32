"""Frozen layers in int8: the kernel's numbers, when the planner takes them, and whole runs."""

import contextlib
import dataclasses
import functools
import random
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import abreast, answer, train, weights
from recipes import RESNET, machine, recipe, resolved_job
from test_tuning import FakeTrials
from torch import nn

from abreast.config.errors import InputError, ReplicaError
from abreast.config.plan import PlanOverrides
from abreast.hardware.machine import compiler_command, this_machine
from abreast.kernels import int8, jit, matmul
from abreast.kernels.substitutes import usable_kernels
from abreast.launcher.planning import plan_by_rule
from abreast.launcher.setting_notes import plan_notes
from abreast.models.freeze import Backbone, split_off_backbone
from abreast.models.profiling.operators import flops_of
from abreast.models.profiling.profiler import ComputeProfiler
from abreast.models.quantize import Int8Backbone, calibration_images, fused_recording, int8_error, int8_layers
from abreast.planner.numerics import MAX_INT8_ERROR
from abreast.planner.tuner import Tuner, baseline_plan

needs_kernel = pytest.mark.skipif(
    not (this_machine().compiler and this_machine().avx2), reason="needs g++ and AVX2"
)
MAX_ERROR = 0.02  # of one layer. A wrong channel, tap or scale gives 0.1 or more


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["", "-mno-avx512f", "-mno-avx512vnni -mno-avxvnni", "-mno-avx512f -mno-avxvnni"])
def any_instructions(request, monkeypatch):
    """Builds the kernel with each width of vector, with VNNI and without, if this processor has them."""
    monkeypatch.setenv("CXX", f"{' '.join(compiler_command())} {request.param}")
    monkeypatch.setattr(int8, "library", functools.cache(jit.library.__wrapped__))


def calibrated(layer, typical):
    layers = int8.Int8Layers()
    layers.calibrate(lambda: layer.requires_grad_(False)(typical))
    return layers


def error(layer, x, typical=None):
    """Returns the error in int8, relative to how much each channel of the output varies."""
    with calibrated(layer, x if typical is None else typical):
        found = layer(x)
    expected = layer(x)
    assert found.shape == expected.shape
    axes = (0, 2, 3) if isinstance(layer, nn.Conv2d) else tuple(range(x.ndim - 1))
    return float((found - expected).norm() / (expected - expected.mean(axes, keepdim=True)).norm())


@needs_kernel
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(64, 32), (7, 64)),
        (lambda: nn.Linear(96, 160, bias=False), (2, 13, 96)),
        (lambda: nn.Linear(1536, 384), (2, 3, 5, 1536)),
        (lambda: nn.Conv2d(64, 64, 1, stride=2), (2, 64, 7, 10)),
        (lambda: nn.Conv2d(160, 96, 3, padding=1), (3, 160, 5, 2)),
        (lambda: nn.Conv2d(64, 32, 3, stride=2, padding=2, dilation=2, bias=False), (2, 64, 9, 8)),
        (lambda: nn.Conv2d(64, 32, 2, stride=2), (2, 64, 6, 7)),
        (lambda: nn.Conv2d(64, 32, 3, padding=1, padding_mode="reflect"), (2, 64, 4, 4)),
        (lambda: nn.Conv2d(64, 32, 4), (2, 64, 12, 12)),  # as many taps as Winograd's
    ],
)
@pytest.mark.usefixtures("any_instructions")
def test_a_layer_is_close_to_fp32_though_its_channels_have_large_means(make, shape):
    layer = make()
    means = 9 * torch.randn(shape[1], 1, 1) if isinstance(layer, nn.Conv2d) else 9 * torch.randn(shape[-1])
    assert 1e-3 < error(layer, torch.randn(shape) + means) < MAX_ERROR


@needs_kernel
@pytest.mark.parametrize(
    ("shape", "padding", "mean"),
    [((1, 64, 14, 14), 1, 9), ((3, 160, 11, 13), 1, 9), ((2, 96, 3, 41), 0, 9), ((5, 64, 1, 2), 2, 0)],
)
@pytest.mark.usefixtures("any_instructions")
def test_winograd_is_close_to_fp32_at_any_size(shape, padding, mean):
    layer, means = nn.Conv2d(shape[1], 96, 3, padding=padding), mean * torch.randn(shape[1], 1, 1)
    typical = torch.randn(1, shape[1], 12, 12) + means
    # On noise, the transforms raise the error by 5/3.
    assert 1e-3 < error(layer, torch.randn(shape) + means, typical) < 5 / 3 * MAX_ERROR


@needs_kernel
def test_a_layer_packed_for_winograd_leaves_other_strides_to_torch():
    layer, typical = nn.Conv2d(64, 32, 3), torch.randn(1, 64, 12, 12)
    layers = calibrated(layer, typical)
    with layers:
        strided = F.conv2d(typical, layer.weight, layer.bias, 2)
    assert strided.equal(F.conv2d(typical, layer.weight, layer.bias, 2))


@needs_kernel
@pytest.mark.parametrize(("side", "products"), [(7, 49 * 9), (11, 36 * 16)])
def test_a_profile_counts_the_products_that_are_computed(side, products):
    layer, x = nn.Conv2d(64, 32, 3, padding=1), torch.randn(1, 64, side, side)
    with calibrated(layer, x), torch.autograd.profiler.profile(record_shapes=True) as profile:
        layer(x)
    (event,) = (each for each in profile.function_events if each.name == "abreast::int8_conv")
    flops = flops_of(event.name, event.input_shapes, event.concrete_inputs)
    assert flops == (2 * 64 * 32 * products, 2 * 64 * 32 * 9 * side**2)


@needs_kernel
def test_a_profile_of_int8_layers_has_the_peak_of_int8():
    layer, x = nn.Linear(64, 32), torch.randn(9, 64)
    profiler = ComputeProfiler(torch.device("cpu"), by_layer=False)
    with calibrated(layer, x), profiler.recording():
        layer(x)
    profile = profiler.result(["bfloat16"])
    assert (profile.precision, list(profile.peaks)) == ("int8", ["int8"])


@pytest.fixture
def bf16_attention(monkeypatch):
    if not jit.library("int8", torch.float32, 0).has_bf16():
        pytest.skip("needs AVX-512 with bf16")
    monkeypatch.setattr(matmul, "SUITS_PROCESSOR", True)


@needs_kernel
@pytest.mark.usefixtures("bf16_attention")
@pytest.mark.parametrize(("queries", "keys", "features"), [(257, 257, 64), (64, 100, 48), (601, 65, 16)])
def test_attention_rounds_only_its_operands_to_bf16(queries, keys, features):
    query = torch.randn(2, queries, 3, features).transpose(1, 2)
    key, value = torch.randn(2, keys, 2, 3, features).permute(2, 0, 3, 1, 4)
    key[1, 2, 7, 0] = torch.nan
    with int8.Int8Layers():
        found = F.scaled_dot_product_attention(query, key, value, scale=0.3).flatten(0, 1)
    weights = (query.bfloat16().float() @ key.bfloat16().float().mT * 0.3).softmax(-1)
    expected = (weights.bfloat16().float() @ value.bfloat16().float()).flatten(0, 1)[:-1]
    assert found[-1].isnan().all()
    assert 1e-5 < (found[:-1] - expected).norm() / expected.norm() < 2e-3  # in fp32 it differs by over 3e-3


@needs_kernel
@pytest.mark.usefixtures("bf16_attention")
@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (torch.randn(1, 2, 70, 16, requires_grad=True), {}),
        (torch.randn(1, 2, 70, 24), {}),
        (torch.randn(1, 2, 70, 16).double(), {}),
        (torch.randn(1, 2, 70, 16), {"is_causal": True}),
    ],
)
def test_other_attention_goes_to_torch(heads, options):
    with int8.Int8Layers():
        found = F.scaled_dot_product_attention(heads, heads, heads, **options)
    assert found.equal(F.scaled_dot_product_attention(heads, heads, heads, **options))


@needs_kernel
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("used", [1, 2, 7, 32, 64])
@pytest.mark.usefixtures("any_instructions")
def test_the_largest_sums_do_not_overflow(sign, used):
    """Inputs parallel to the weights reach the bound."""
    layer, pattern = nn.Linear(64, 32, bias=False), (torch.arange(64) < used).float()
    layer.weight.data.copy_(pattern.expand(32, 64))
    with calibrated(layer, torch.tensor([[1.0], [-1.0]]).expand(2, 64)):
        found = layer(sign * 1e6 * pattern)
    torch.testing.assert_close(found, torch.full((32,), sign * 1e6 * used), rtol=0.03, atol=0)


@needs_kernel
@pytest.mark.usefixtures("any_instructions")
def test_an_outlier_costs_no_other_token_its_precision_and_nan_is_passed_on():
    layer, x = nn.Linear(128, 32), torch.randn(9, 128)
    with calibrated(layer, x):
        plain = layer(x)
        x[0, 5], x[1, 40], x[2, 70] = 1e4, torch.nan, torch.inf
        found = layer(x)
    assert found[3:].equal(plain[3:])
    assert (found[0] - layer(x[0])).norm() < 0.03 * found[0].norm()
    assert found[1:3].isnan().all()


@needs_kernel
def test_other_calls_go_to_torch():
    frozen, trained, x = nn.Conv2d(64, 32, 3), nn.Conv2d(64, 32, 3), torch.randn(2, 64, 5, 5)
    layers = calibrated(frozen, x)
    layers.calibrate(lambda: trained(x))
    calls = [
        lambda: trained(x),
        lambda: frozen(x.clone().requires_grad_()),
        lambda: frozen(x[0]),
        lambda: frozen(x[:0]),
        lambda: F.conv2d(x, frozen.weight),
        lambda: F.conv2d(x, frozen.weight, frozen.bias, stride=(1, 2)),
        lambda: F.conv2d(x, frozen.weight, frozen.bias, padding="same"),
    ]
    for call in calls:
        with layers:
            found = call()
        assert found.equal(call())
    for wrong in (x[:, :32], x[:, :, :2]):
        with layers, pytest.raises(RuntimeError, match=r"channels|Kernel size"):
            frozen(wrong)


@needs_kernel
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_layer_that_is_no_longer_frozen_gets_its_gradient(name):
    layer, x = nn.Linear(64, 32), torch.randn(5, 64)
    with calibrated(layer, x):
        parameter = getattr(layer, name).requires_grad_()
        layer(x).sum().backward()
    assert parameter.grad.any()


@needs_kernel
@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
@pytest.mark.slow
def test_features_are_the_same_bits_in_any_batch_and_on_any_threads(name):
    image, threads = recipe(image_size=(160, 160)).image, torch.get_num_threads()
    model = timm.create_model(name, num_classes=3).eval().to(memory_format=torch.channels_last)
    images = calibration_images(image).flip(2, 3)

    def features(images, threads):
        torch.set_num_threads(threads)
        backbone = split_off_backbone(model, images[:1])
        found = Int8Backbone(backbone, image, contextlib.nullcontext())(images)
        assert fused_recording(backbone, image)
        assert torch.get_num_threads() == threads
        return found

    try:
        alone, together = features(images[2:3], 1), features(images, 3)
    finally:
        torch.set_num_threads(threads)
    assert alone.equal(together[2:3])
    expected = split_off_backbone(model, images)(images)
    assert 0 < (together - expected).norm() < 0.03 * expected.norm()


class Block(nn.Module):
    """`body` takes the feature map and two convolutions."""

    def __init__(self, body):
        super().__init__()
        self.stem, self.body, self.head = nn.Conv2d(3, 64, 1), body, nn.Linear(64, 2)
        self.a, self.b = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 1)

    def forward(self, images):
        return self.head(self.body(self.stem(images), self.a, self.b).mean((2, 3)))


def recorded_calls(body):
    """Checks that a backbone gives the bits of its modules. Returns the recorded calls of `body`, if any."""
    image, images = recipe(image_size=(11, 11)).image, torch.randn(2, 3, 11, 11)
    images[1] *= 1000
    model = Block(body).to(memory_format=torch.channels_last)
    backbone = Backbone(model, "head", images)
    forward = Int8Backbone(backbone, image, contextlib.nullcontext())
    for each in (*images.split(1), images[:1, :, 1:]):
        found = forward(each)
        with int8_layers(backbone, image):
            assert found.equal(backbone(each.clone(memory_format=torch.channels_last)))
    if not (recording := fused_recording(backbone, image)):
        return None
    names = [getattr(call.function, "__name__", "int8") for call in recording.calls]
    return " ".join(names[names.index("conv2d") + 1 : names.index("mean")])


def add_to_a_viewed_tensor(x, a, b):
    view = (y := a(x))[:]
    y += b(x)
    return y * view


def saturated_pixels(x):
    """Is the same for all ordinary images, and is computed out of a recording's sight."""
    with torch.DisableTorchFunction():
        return (x > 100).sum()


def peak(x):
    with torch.DisableTorchFunction():
        return float(x.max())


SCRATCH = torch.zeros(1, 64, 1, 1)  # which threads would share


@needs_kernel
@pytest.mark.parametrize(
    ("body", "calls"),
    [
        (lambda x, a, b: F.relu(x + b(a(x).relu_())), "int8 int8"),
        (lambda x, a, b: F.relu(a(x).add_(x), inplace=True), "int8"),
        (lambda x, a, b: a(x).add_(b(x)).relu(), "int8 int8"),
        (lambda x, a, b: a(x).relu() + x, "int8 add"),
        (lambda x, a, b: x + (a(x) + x), "int8 add"),
        (lambda x, a, b: (y := a(x)).relu() * y, "int8 relu mul"),
        (lambda x, a, b: (y := a(x)) + y, "int8 add"),
        (lambda x, a, b: a(x) + 1, "int8 add"),
        (lambda x, a, b: torch.add(a(x), x, alpha=2), "int8 add"),
        (lambda x, a, b: x[..., :1] + a(x), "__getitem__ int8 add"),
        (add_to_a_viewed_tensor, "int8 __getitem__ int8 add_ mul"),
        (lambda x, a, b: a(x) if x.max() > 100 else b(x), "max gt __bool__ int8"),
        (lambda x, a, b: a(torch.from_numpy(x.detach().numpy())), None),
        (lambda x, a, b: a(torch.from_dlpack(torch.to_dlpack(x))), None),
        (lambda x, a, b: a(x) + saturated_pixels(x), None),
        (lambda x, a, b: a(x) / peak(x), None),
        (lambda x, a, b: a(x) * SCRATCH.copy_(x[:1, :, :1, :1]), None),
        (lambda x, a, b: a(x) if random.random() > 1e-9 else b(x), None),
    ],
)
def test_a_recorded_backbone_fuses_what_it_may_and_gives_the_bits_of_its_modules(body, calls):
    assert recorded_calls(body) == calls


@needs_kernel
def test_modules_run_only_for_a_profile():
    image, images = recipe(image_size=(11, 11)).image, torch.randn(1, 3, 11, 11)
    model, calls = Block(lambda x, a, b: calls.append(1) or a(x)), []
    forward = Int8Backbone(Backbone(model, "head", images), image, contextlib.nullcontext())
    forward(images)
    calls.clear()
    forward(images)
    assert not calls
    with torch.autograd.profiler.profile():
        forward(images)
    assert calls


@needs_kernel
def test_the_check_fails_for_images_whose_differences_int8_would_hide():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 32, 1)).requires_grad_(False)
    image, different = recipe(image_size=(8, 8)).image, torch.randn(4, 3, 8, 8)
    assert int8_error(model, image, different) < MAX_ERROR
    assert int8_error(model, image, different[0] + different / 100) > MAX_INT8_ERROR


def test_a_kernel_that_cannot_be_built_names_the_flag(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(int8, "library", jit.library.__wrapped__)
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 32, 1)).requires_grad_(False)
    with pytest.raises(ReplicaError, match=r"cannot be built.*--no-int8"):
        int8_layers(model, recipe(image_size=(8, 8)).image)


def test_only_wide_frozen_layers_count():
    wide, narrow = nn.Linear(64, 32), nn.Linear(32, 32)
    assert "int8" not in usable_kernels(wide) + usable_kernels(narrow.requires_grad_(False))
    assert "int8" in usable_kernels(wide.requires_grad_(False))


class Int8Trials(FakeTrials):
    def __init__(self, gain, error):
        super().__init__({"int8": gain})
        self.error = error

    def options(self, plan):
        return super().options(plan) | ({"int8"} if plan.int8 else set())

    def int8_error(self, plan):
        return self.error


def frozen_job(steps=3000, usable=("int8",), **hardware):
    job = resolved_job(machine(2, **{"avx2": True} | hardware), steps=steps, batch_size=64, slice_size=16)
    return dataclasses.replace(job, model_facts=dataclasses.replace(RESNET, usable_kernels=usable))


@pytest.mark.parametrize(
    ("gain", "error", "job", "flags", "outcome"),
    [
        (1.6, 0.08, {}, {}, "taken"),
        (1.1, 0.08, {}, {}, "no clear gain"),
        (1.6, 0.3, {}, {}, "its error is 30%"),
        (1.6, float("inf"), {}, {}, "its error is inf"),
        (1.6, 0.08, {"steps": 20}, {}, "too short"),
        (1.6, 0.08, {"avx2": False}, {}, "AVX2"),
        (1.6, 0.08, {"usable": ()}, {}, None),
        (1.6, 0.08, {}, {"precision": "fp32"}, None),
        (1.6, 0.08, {}, {"int8": False}, None),
        (1.6, 0.08, {}, {"winograd": False}, "taken"),
        (1.6, 0.08, {"usable": ("int8", "winograd")}, {"winograd": False}, "--no-winograd"),
    ],
)
def test_the_planner_takes_int8_only_if_it_is_faster_and_close(gain, error, job, flags, outcome):
    job, overrides = frozen_job(**job), PlanOverrides(**flags)
    by_rule = plan_by_rule(overrides, job)
    tuner = Tuner(baseline_plan(by_rule, overrides), overrides, job, Int8Trials(gain, error))
    tuner.tune()
    found = [each.reason or "taken" for each in tuner.decisions if each.option == "int8 layers"]
    assert [outcome in reason for reason in found] == [True] if outcome else not found
    assert (by_rule.int8, tuner.plan.int8) == (False, outcome == "taken")


@pytest.mark.parametrize(("flags", "count"), [({"winograd": False}, 1), ({}, 0)])
def test_a_run_in_int8_says_that_no_winograd_has_no_effect_there(flags, count):
    overrides = PlanOverrides(int8=True, **flags)
    notes = plan_notes(overrides, plan_by_rule(overrides, frozen_job()))
    assert ["--no-winograd has no effect" in note.text for note in notes] == [True] * count


def test_one_slow_trial_does_not_rule_int8_out():
    class BusyAtFirst(Int8Trials):
        def time(self, plan, attempt=0):
            self.gains = {"int8": 1.6 if attempt else 0.7}
            return super().time(plan, attempt)

    job, overrides = frozen_job(), PlanOverrides()
    tuner = Tuner(baseline_plan(plan_by_rule(overrides, job), overrides), overrides, job, BusyAtFirst(1, 0))
    tuner.tune()
    assert [each.taken for each in tuner.decisions if each.option == "int8 layers"] == [True]


@pytest.mark.parametrize(
    ("job", "flags", "message"),
    [
        ({}, {"exact": True}, "--exact"),
        ({}, {"compile": True}, "--compile"),
        ({}, {"precision": "fp64"}, "fp64"),
        ({"gpus": 1}, {}, "for a CPU"),
        ({"usable": ()}, {}, "--freeze"),
    ],
)
def test_the_flag_is_refused_where_it_cannot_hold(job, flags, message):
    with pytest.raises(InputError, match=f"{message}.*Leave out --int8"):
        plan_by_rule(PlanOverrides(int8=True, **flags), frozen_job(**job))


WIDE = """
from torch import nn

def model(classes):
    layers = nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, classes))
"""
FLAGS = "--model wide.py:model --image-size 16 --batch-size 12 --slice-size 6 --steps 30 --lr 0.02 --seed 1 "
FLAGS += "--augment none --no-flip --views 1 --schedule constant --warmup-steps 0 --cache-size 0"


@needs_kernel
@pytest.mark.slow
def test_a_run_in_int8_is_the_same_on_any_replicas_and_stays_in_it_when_resumed(colours):
    Path("wide.py").write_text(WIDE)
    run = functools.partial(train, colours)
    straight = run("straight", f"{FLAGS} --freeze backbone --int8 --replicas 2")
    run("resumed", f"{FLAGS} --freeze backbone --int8 --replicas 1 --steps 10")
    assert "frozen layers in int8" in abreast("resume", "resumed", "--steps=30", "--no-tune").stderr
    run("by pattern", f"{FLAGS} --freeze 0,2 --int8 --replicas 1")
    run("fp32", f"{FLAGS} --freeze backbone --replicas 1")
    head = {name: weights(name)["6.weight"] for name in ("straight", "resumed", "by pattern", "fp32")}
    torch.testing.assert_close(head["resumed"], head["straight"], atol=1e-5, rtol=0)
    for name in ("straight", "by pattern"):
        assert 1e-4 < (head[name] - head["fp32"]).norm() / head["fp32"].norm() < 0.1
    assert weights("straight")["2.weight"].equal(weights("fp32")["2.weight"])
    assert answer("eval", "straight")["metrics"]["top1"] == straight["metrics"]["top1"] > 0.9
