"""Compiling a model block by block, the planner's decision to compile, and its effect on the all-reduce."""

import dataclasses

import pytest
import torch
from recipes import RESNET, machine, observed, resolved_job
from test_cuda_graphs import train_in_process
from test_tuning import FakeTrials
from torch import nn

from abreast.config.plan import PlanOverrides
from abreast.engine.compilation import compile_model
from abreast.hardware.machine import this_machine
from abreast.kernels.substitutes import Substitutes
from abreast.launcher.planning import plan_by_rule
from abreast.models.facts import Block, MemoryProfile, ModelSpec
from abreast.models.inspection import inspect_model
from abreast.planner.compilation import blocks_to_compile
from abreast.planner.job import ResolvedJob
from abreast.planner.tuner import Tuner, baseline_plan
from abreast.runs.ledger import PhaseTimes
from abreast.tasks.table import model_adapter
from abreast.why.distributed import slow_all_reduce
from abreast.why.scaling import predict_scaling


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the compiler has traced. It generates no code for them, which would take long."""
    traced, real = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda function, **_: real(function, dynamic=False, backend=backend)
    )
    with torch._dynamo.config.patch(recompile_limit=1):  # too low for two kinds of block
        yield traced
    torch.compiler.reset()


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


class Dropping(nn.Conv2d):
    def forward(self, x):
        return x + nn.functional.dropout(super().forward(x), 0.3)


def stack():
    torch.manual_seed(0)
    wide, narrow = ([Residual(n, n) for _ in range(3)] for n in (6, 4))
    return nn.Sequential(nn.Linear(2, 6), *wide, nn.Linear(6, 4), nn.Tanh(), *narrow, nn.Linear(4, 1))


@pytest.mark.slow
def test_equal_blocks_are_compiled_once_and_hand_over_their_gradients_one_by_one(graphs):
    model, plain, inputs = stack(), stack(), torch.randn(5, 2)
    forward = compile_model(model, [["1"], ["2"], ["3"], ["4", "5"], ["6"], ["7"], ["8"]])
    order = []
    model[8].weight.register_post_accumulate_grad_hook(lambda _: order.append("last block's gradient"))

    def watch(module, inputs, output):
        output.register_hook(lambda _: order.append("earlier block's backward pass"))

    with model[7].register_forward_hook(watch):
        forward(inputs).sum().backward()
    plain(inputs).sum().backward()
    assert len(graphs) == 3
    assert order == ["last block's gradient", "earlier block's backward pass"]
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])

    model.eval()(inputs[:2])  # as validation does
    compile_model(stack(), [["1"], ["4", "5"], ["8"]])(inputs)  # as training does, after the trials
    assert len(graphs) == 3


@pytest.mark.slow
def test_compiled_blocks_draw_the_eager_models_random_numbers_and_are_reused_after_a_trial(graphs):
    def net(classes):
        blocks = (Dropping(3, 3, 1) for _ in range(3))
        return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(3 * 8 * 8, classes))

    def compiled():
        return train_in_process(net, steps=2, compile=True, compiled_blocks=(("1",), ("2",)))[0]

    torch.testing.assert_close(compiled(), train_in_process(net, steps=2)[0])
    traced = len(graphs)
    compiled()
    assert len(graphs) == traced > 0


@pytest.mark.slow
@pytest.mark.skipif(not this_machine().compiler, reason="needs g++")
def test_compiled_blocks_call_our_kernels(graphs):
    def block():
        return nn.Sequential(
            nn.Conv2d(64, 64, 3, padding=1), nn.Tanh(), nn.Conv2d(64, 64, 3, padding=1, groups=64)
        )

    model = nn.Sequential(nn.Conv2d(3, 64, 1), block(), block()).to(memory_format=torch.channels_last)
    images = torch.randn(16, 3, 28, 28).contiguous(memory_format=torch.channels_last)
    expected = torch.autograd.grad(model(images).square().mean(), model.parameters())
    with Substitutes(kernels=True, winograd=True, emit=print), torch.profiler.profile() as profile:
        loss = compile_model(model, [["1"], ["2"]])(images).square().mean()
        actual = torch.autograd.grad(loss, model.parameters())
    assert len(graphs) == 1
    assert {"abreast::winograd", "abreast::depthwise"} <= {event.key for event in profile.key_averages()}
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def facts(name):
    return inspect_model(ModelSpec(name, 10, None, task="classify"), model_adapter("classify", name))


@pytest.mark.parametrize(
    ("model", "exchange", "blocks"),
    [
        ("vit_tiny_patch16_224", "none", 12),
        ("resnet18", "none", 0),  # seven of its eight blocks differ
        ("resnet18", "all-reduce", 8),
        ("cifarnet", "all-reduce", 0),
    ],
)
@pytest.mark.slow
def test_a_model_is_compiled_by_block_if_they_repeat_or_an_all_reduce_can_overlap(model, exchange, blocks):
    assert len(blocks_to_compile(facts(model), exchange)) == blocks


def compiles(seconds, gain=1.3, kinds=8, **settings):
    """Tunes a run on one GPU, of a model with 16 blocks. Returns the decision about the compiler."""
    blocks = tuple(
        Block((f"block{n}",), n % kinds, 0, 0, 0, RESNET.flops // 16, layers=10) for n in range(16)
    )
    settings = {"steps": round(seconds / 0.64), "batch_size": 64, "slice_size": 64} | settings
    job = dataclasses.replace(
        resolved_job(machine(16, gpus=1), **settings),
        model_facts=dataclasses.replace(RESNET, memory=MemoryProfile(blocks)),
    )
    overrides = PlanOverrides()
    baseline = baseline_plan(plan_by_rule(overrides, job), overrides)
    tuner = Tuner(baseline, overrides, job, FakeTrials({"compile": gain}))
    tuner.tune()
    return next(decision for decision in tuner.decisions if decision.option == "compiling")


def test_five_minutes_on_a_gpu_repay_compiling_blocks_that_repeat():
    assert compiles(300).taken
    assert compiles(120, gain=2, kinds=1).taken
    for decision in (
        compiles(120),
        compiles(300, kinds=16),
        compiles(300, progressive=True, image_size=(224, 224)),
    ):
        assert (decision.gain, decision.reason) == (None, "the run is too short to repay a trial")
    assert compiles(300, gain=1.05).reason == "the run is too short to repay the compiler"


def test_each_shape_of_a_detector_s_images_adds_to_the_cost_of_compiling(monkeypatch):
    monkeypatch.setattr(ResolvedJob, "image_shapes", 5)
    assert not compiles(300).taken
    assert compiles(1500).taken


def test_why_prices_the_all_reduce_that_a_plan_leaves_exposed():
    """ResNet-50's gradients take 23 ms among eight GPUs on PCIe, and its last bucket 4 ms."""

    def exposed_ms(slice_size=256, **changes):
        times = PhaseTimes(slices=100 * 0.06, images=100 * 256)
        run = observed([times], gpus=8, batch_size=256, slice_size=slice_size)
        run = dataclasses.replace(run, plan=dataclasses.replace(run.plan, **changes))
        speeds = {each.devices: each.grown_batch for each in predict_scaling(run)}
        return 1000 * 256 * (8 / speeds[8] - 1 / speeds[1]) - 2.4  # less the wait for stragglers

    assert exposed_ms() == exposed_ms(graphs=True) == pytest.approx(4, abs=0.5)
    assert exposed_ms(slice_size=64) == pytest.approx(23 - 10, abs=0.5)  # the last slice alone hides some
    assert exposed_ms(exchange="host") == pytest.approx(23, abs=0.5)
    assert exposed_ms(slice_size=64, bf16_gradients=True) == pytest.approx(4, abs=0.5)


@pytest.mark.parametrize(("blocks", "overlaps"), [((), False), ((("layer1",), ("layer2",)), True)])
def test_why_says_so_if_compiling_has_removed_the_overlap(blocks, overlaps):
    run = observed([PhaseTimes(slices=6, peers=3, images=25600)] * 2, gpus=2, batch_size=512, slice_size=256)
    run = dataclasses.replace(run, plan=dataclasses.replace(run.plan, compile=True, compiled_blocks=blocks))
    text = " ".join(str(each) for each in slow_all_reduce(run))
    assert "The all-reduce of" in text
    assert ("because the model is compiled as one piece" not in text) == overlaps
