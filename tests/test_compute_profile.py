"""Profiling `compute`: planted models, FLOPs against torch's own count, and made-up traces of a GPU."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from abreast.hardware import peak
from abreast.kernels import matmul
from abreast.kernels.flops import Flops
from abreast.kernels.substitutes import Substitutes
from abreast.models.profiling.profiler import ComputeProfiler
from abreast.models.profiling.trace import NO_LAYER, Mark, Operator, summarise
from abreast.runs import compute_profile as kinds
from abreast.runs.compute_profile import LayerTime

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def profiled(model, inputs, device=CPU):
    model(inputs).sum().backward()
    profiler = ComputeProfiler(device, by_layer=True)
    with profiler.recording():
        model(inputs).sum().backward()
    return profiler.result()


def largest_kind(profile):
    return max(profile.operations, key=profile.operations.get)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_slow_layer_is_named_in_the_pass_in_which_it_is_slow():
    class SlowBackward(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: time.sleep(0.1) or grad)

    slow_forward = Function(lambda x: time.sleep(0.1) or x)
    block = nn.Sequential(nn.ReLU(), Function(SlowBackward.apply))
    profile = profiled(nn.Sequential(nn.Linear(4, 4), slow_forward, block, nn.Linear(4, 2)), torch.ones(2, 4))
    forward = max(profile.layers, key=lambda layer: layer.forward)
    backward = max(profile.layers, key=lambda layer: layer.backward)
    assert (forward.name, forward.module_class, backward.name) == ("1", "Function", "2.1")
    assert min(forward.forward, backward.backward) >= 0.099
    assert largest_kind(profile) == kinds.PYTHON
    assert sum(layer.forward + layer.backward for layer in profile.layers) == pytest.approx(profile.seconds)


def test_an_elementwise_model_is_told_from_one_of_matmuls():
    waves = nn.Sequential(nn.Linear(1, 512), *[Function(lambda x: x.sin().exp())] * 10)
    elementwise = profiled(waves, torch.ones(1024, 1))
    matmuls = profiled(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), torch.ones(1024, 512))
    assert (largest_kind(elementwise), largest_kind(matmuls)) == (kinds.ELEMENTWISE, kinds.MATMUL)
    assert matmuls.flops == 5 * 2 * 1024 * 512 * 512  # the first layer's input needs no gradient
    assert list(matmuls.peaks) == ["float32"]


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 4, (1, 3), dilation=2)], (2, 3, 17, 12)),
        ([nn.Conv2d(3, 8, 3, padding="same"), nn.ConvTranspose2d(8, 4, 2, 2)], (2, 3, 8, 8)),
        ([nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3).requires_grad_(False)], (2, 3, 8, 8)),
        ([nn.Conv1d(3, 8, 3), nn.Linear(6, 5), Function(lambda x: x @ x.mT)], (2, 3, 8)),
    ],
)
def test_the_flops_are_those_that_torch_counts(layers, shape):
    model, inputs = nn.Sequential(*layers), torch.ones(shape)
    with FlopCounterMode(display=False) as counter:
        model(inputs).sum().backward()
    profile = profiled(model, inputs)
    assert profile.flops == profile.direct_flops == counter.get_total_flops()


def test_fused_attention_and_autocast():
    attend = Function(lambda x: F.scaled_dot_product_attention(x, x, x))
    profile = profiled(attend, torch.ones(2, 3, 16, 8, requires_grad=True))
    assert profile.flops == 3.5 * 2 * 2 * (2 * 3 * 16 * 16 * 8)
    assert kinds.ATTENTION in profile.operations
    linear = nn.Linear(8, 8)
    profile = profiled(Function(torch.autocast("cpu")(linear.forward)), torch.ones(2, 8))
    assert profile.precision == "bfloat16"
    assert kinds.COPIES in profile.operations


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "kernel", "executed"), [(1, 3, 1 / 4), (1, 5, 64 / 400), (32, 3, 1)])
def test_our_kernels_count_the_multiplications_that_they_do(groups, kernel, executed):
    conv = nn.Conv2d(32, 32, kernel, padding=kernel // 2, groups=groups)
    inputs = torch.ones(2, 16, 16, 32).permute(0, 3, 1, 2).requires_grad_()
    plain = profiled(conv, inputs)
    with Substitutes(kernels=True, winograd=True, emit=pytest.fail):
        ours = profiled(conv, inputs)
    assert ours.direct_flops == plain.flops == 3 * 2 * 2 * 16 * 16 * conv.weight.numel()
    assert ours.flops == pytest.approx(executed * plain.flops)
    assert kinds.CONVOLUTION in ours.operations


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "kind"),
    [
        (lambda: nn.Linear(64, 128), kinds.MATMUL),
        (lambda: nn.Conv2d(32, 128, 1), kinds.CONVOLUTION),
        (lambda: nn.Conv2d(32, 128, 3, 2, 1), kinds.CONVOLUTION),
    ],
)
def test_our_matmul_counts_as_the_layer_that_it_computes(layer, kind, monkeypatch):
    monkeypatch.setattr(matmul, "SUITS_PROCESSOR", True)
    inputs = torch.ones(2, 64, 64, 32).permute(0, 3, 1, 2).requires_grad_()
    plain = profiled(layer(), inputs)
    with Substitutes(kernels=True, winograd=True, emit=pytest.fail):
        ours = profiled(layer(), inputs)
    assert ours.flops == plain.flops > 0
    assert {kinds.MATMUL, kinds.CONVOLUTION} & set(ours.operations) == {kind}


def test_profiling_changes_no_gradient_and_draws_no_random_number():
    def outcome(model, run):
        torch.manual_seed(0)
        run(model, torch.randn(4, 3, 8, 8))
        return [*(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 2, 3))
    plain = outcome(copy.deepcopy(model), lambda net, x: [net(x).sum().backward() for _ in range(2)])
    assert all(map(torch.equal, outcome(model, profiled), plain))
    assert not torch.autograd._profiler_enabled()
    assert not nn.modules.module._global_forward_pre_hooks


def test_what_runs_during_a_pause_is_not_counted():
    profiler, x = ComputeProfiler(CPU, by_layer=False), torch.ones(4, 4)
    with profiler.recording():
        x @ x
        profiler.pause()
        F.max_pool1d(x @ x, 2)
    profile = profiler.result()
    assert profile.flops == 2 * 4**3
    assert kinds.POOLING not in profile.operations


def test_the_peak_is_the_best_rate_of_either_kernel(monkeypatch):
    seconds = {(128, 128): 2e-4, (256, 256): 1e-3, (2, 32, 16, 16): 2e-3}
    monkeypatch.setattr(peak, "_seconds", lambda call, _: seconds[call().shape])
    assert peak.measure_peaks(CPU, ["float32"]) == {"float32": pytest.approx(2 * 256**3 / 1e-3)}


def test_on_a_gpu_only_the_kernels_count_and_the_backward_pass_has_its_own_thread():
    conv = "stem", "Conv2d"
    events = [
        Mark(0, 1, conv),
        Operator(1, 4, 1, "aten::convolution", 7, flops=Flops(10, 10), dtype="bfloat16"),
        Operator(2, 3, 1, "aten::cudnn_convolution", kernel_seconds=0.5),
        Mark(5, 1, NO_LAYER),
        Operator(6, 7, 1, "aten::_log_softmax", 8, kernel_seconds=0.125),
        Operator(8, 11, 2, "autograd::engine::evaluate_function: ConvolutionBackward0", 7),
        Operator(9, 10, 2, "aten::convolution_backward", -1, 1.0, Flops(20, 20), "bfloat16"),
        Mark(12, 1, None),
        Operator(13, 14, 1, "aten::_fused_adamw_", kernel_seconds=9),
    ]
    profile = summarise(reversed(events), on_gpu=True)
    assert profile.operations == {kinds.CONVOLUTION: 1.5, kinds.ELEMENTWISE: 0.125}
    assert profile.layers == (LayerTime(*conv, 0.5, 1.0), LayerTime("", "", 0.125, 0))
    assert (profile.flops, profile.precision) == (30, "bfloat16")


def test_a_compiled_model_has_its_library_calls_and_its_fused_kernels():
    events = [
        Mark(0, 1, NO_LAYER),
        Operator(1, 9, 1, "Torch-Compiled Region: 0/0"),
        Operator(2, 5, 1, "aten::convolution"),
        Operator(3, 4, 2, "gloo:all_reduce"),
        Mark(10, 1, None),
    ]
    operations = summarise(events, on_gpu=False).operations
    assert operations == {kinds.PYTHON: 2, kinds.COMPILED: 5, kinds.CONVOLUTION: 3}


@pytest.mark.gpu
def test_a_gpu_s_kernels_are_found_and_stay_below_its_peak():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 4096)).cuda()
    profile = profiled(model, torch.ones(4096, 4096, device="cuda"), torch.device("cuda"))
    assert largest_kind(profile) == kinds.MATMUL
    assert all(layer.forward and layer.backward for layer in profile.layers if layer.module_class == "Linear")
    assert 0 < profile.flops / profile.seconds < 2 * profile.peaks["float32"]
