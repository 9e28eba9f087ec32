"""The options of `abreast run`, installed in this process, against the same training without them."""

import contextlib
import copy
import io
import itertools
import json
import math
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, get_worker_info
from torch.utils.flop_counter import FlopCounterMode

from abreast.autotune import loaders, optimizers, prefetch, ranks, search
from abreast.autotune.checks import replay_errors
from abreast.autotune.messages import Settings
from abreast.autotune.option import Option, StepTimes
from abreast.autotune.summary import OPTIONS
from abreast.autotune.tuner import Tuner
from abreast.hardware.machine import compiler_command
from abreast.kernels import attention, matmul, winograd

needs_compiler = pytest.mark.skipif(not compiler_command(), reason="needs g++")


# The search, on made-up times.


def option(name, **attributes):
    made = Option()
    vars(made).update(name=name, **attributes)
    return made


def searched(options, gains, steps=40, seconds=2.0, remembered=None, noise=0.0):
    """Returns the search, and the options of each step. Each option divides the step's time by its gain."""
    rng, found, history = random.Random(0), search.Search(options, remembered or {}), []
    decisions, times = found.steps(), None
    for _ in range(steps):
        history.append(decisions.send(times))
        step = seconds / math.prod(gains[name] for name in history[-1]) * rng.uniform(1 - noise, 1 + noise)
        times = StepTimes(step)
    return found, history


def test_large_gains_are_proved_in_a_few_slow_steps():
    gains = {"kernels": 1.6, "layout": 1.3}
    options = [option("kernels", is_likely=True, needs="layout"), option("layout", is_likely=True)]
    found, history = searched(options, gains)
    assert found.gains == pytest.approx(gains | {search.ALL_TOGETHER: 1.6 * 1.3})
    assert sum(each != set(gains) for each in history) == 2 + search.PLAIN_TURNS


@pytest.mark.parametrize("seconds", [0.05, 0.5, 4])
def test_the_total_gain_is_that_of_warm_steps(seconds):
    """The script's first steps are slow whatever their options, and so is the first with each option."""
    allocator = option("allocator", is_likely=True, alternates=False, part="system")
    found = search.Search([option("kernels", is_likely=True), allocator], {})
    decisions, warm = found.steps(), set()
    names = decisions.send(None)
    for step in range(2, 300):
        cold = 1.5 if step <= 3 or not names <= warm else 1.0
        warm |= names
        system = seconds * (cold - 1 + (0 if "allocator" in names else 0.05))
        compute = seconds / (1.3 if "kernels" in names else 1)
        names = decisions.send(StepTimes(compute + system, system=system))
    assert found.gains == pytest.approx({"kernels": 1.3, "allocator": 1.05, search.ALL_TOGETHER: 1.3 * 1.05})


@pytest.mark.parametrize("is_likely", [True, False])
@pytest.mark.parametrize(("gain", "is_kept"), [(0.7, False), (0.97, False), (1.12, True), (3, True)])
def test_only_what_is_faster_is_kept_despite_noise(gain, is_kept, is_likely):
    found, history = searched([option("a", is_likely=is_likely)], {"a": gain}, 300, seconds=0.1, noise=0.1)
    assert found.is_settled
    assert history[-1] == ({"a"} if is_kept else set())


@pytest.mark.parametrize(("layout", "kept"), [(0.9, {"kernels", "layout"}), (0.5, set())])
def test_a_slower_layout_is_kept_only_if_the_kernels_make_up_for_it(layout, kept):
    options = [option("kernels", is_likely=True, needs="layout"), option("layout", is_likely=True)]
    found, history = searched(options, {"kernels": 1.6, "layout": layout})
    assert history[-1] == kept
    assert set(searched(options, {"kernels": 1, "layout": 1}, remembered=found.gains)[1]) == {frozenset(kept)}


def test_one_disturbed_step_does_not_reject_a_likely_option():
    found = search.Search([option("a", is_likely=True)], {})
    decisions = found.steps()
    names = decisions.send(None)
    for step in range(20):
        names = decisions.send(StepTimes((1.0 if names else 2.0) * (3 if step == 2 else 1)))
    assert names == {"a"}


@pytest.mark.parametrize("loser", ["kernels", "layout"])
def test_a_likely_option_that_gains_only_with_fewer_threads_is_kept(loser):
    options = [option("kernels", is_likely=True, needs="layout"), option("layout", is_likely=True)]
    found = search.Search([*options, option("threads")], {})
    decisions = found.steps()
    names = decisions.send(None)
    for _ in range(40):
        gains = [0.7 if name == loser and "threads" not in names else 1.3 for name in names]
        names = decisions.send(StepTimes(2 / math.prod(gains)))
    assert found.gains == pytest.approx(dict.fromkeys(names, 1.3) | {search.ALL_TOGETHER: 1.3**3})


def test_a_costly_option_waits_until_it_is_due():
    asked = iter(range(1000))
    found, history = searched([option("a", is_due=lambda: next(asked) > 20)], {"a": 1.5})
    assert not any(history[:20])
    assert history[-1] == {"a"}
    assert found.total_gain == pytest.approx(1.5)


# The options, in real training.


@pytest.fixture
def tuned(monkeypatch):
    """Returns a context in which these options get a short trial that they win, and their verdicts."""
    monkeypatch.setattr(search, "TURN_SECONDS", 0)
    monkeypatch.setattr(search, "gain_of", lambda *_: 2.0)

    @contextlib.contextmanager
    def context(*names, error="", **settings):
        machine = {"cores": [[0], [1]], "memory": 2**40, "has_compiler": True}
        without = [name for name in OPTIONS if name not in names]
        tuner = Tuner(os.getcwd(), Settings(cwd=os.getcwd(), without=without, **machine, **settings))
        tuner.install()
        verdicts = {}
        try:
            yield verdicts
        finally:
            tuner._patcher.remove_all()
        choice = json.loads(Path(f"{os.getpid()}.json").read_text())
        assert choice["error"] == error
        verdicts |= {verdict["option"]: verdict for verdict in choice["verdicts"]}

    return context


class Net(nn.Module):
    """Its `middle(net, x)` comes between two convolutions."""

    def __init__(self, middle):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32))
        self.inner = nn.Conv2d(32, 32, 3, padding=1)
        self.last = nn.Conv2d(32, 4, 1)
        self.middle = middle
        self.calls = 0

    def forward(self, x):
        if self.middle is not flattened:  # a counter would make the compiler start again in every step
            self.calls += 1
        return self.last(self.middle(self, self.first(x)))


def plain_middle(net, x):
    return F.dropout(net.inner(x).tanh(), 0.3, net.training)


def flattened(net, x):
    return plain_middle(net, x).view(len(x), -1).roll(1, 1).view(x.shape)


def training(middle=plain_middle, loss=None, optimizer=None, dtype=torch.float64, device="cpu", steps=22):
    """Returns all that a script could see of its training. The images grow in the last steps."""
    torch.manual_seed(0)
    net = Net(middle).to(device, dtype)
    optimizer = (optimizer or (lambda weights: torch.optim.SGD(weights, lr=0.05)))(net.parameters())
    losses = []
    for step in range(steps):
        images = torch.randn(8, 3, 8, 8 if step < steps - 2 else 12, dtype=dtype).to(device)
        value = loss(net, images) if loss else (net(images) - 1).square().mean()
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        losses.append(value.detach())
    with torch.inference_mode():
        outputs = [net.eval()(images) for _ in range(2)]
    state = optimizer.state_dict()
    return (losses, outputs, net.state_dict(), state["state"], net.calls, torch.rand(1)), state[
        "param_groups"
    ]


def assert_same(ours, plain, tolerance=1e-9):
    torch.testing.assert_close(ours[0], plain[0], rtol=0, atol=tolerance, check_stride=True)
    assert ours[1] == plain[1]


def noisy(net, x):
    x = F.dropout(net.inner(x), 0.2, inplace=True) + torch.randn_like(x) * torch.empty_like(x).uniform_()
    return F.dropout(x.permute(0, 2, 3, 1), 0.2).permute(0, 3, 1, 2)


def checkpointed(use_reentrant):
    def middle(net, x):
        def block(x):
            return net.inner(F.conv2d(F.dropout(x, 0.2), net.inner.weight, padding=1))

        return checkpoint(block, x, use_reentrant=use_reentrant) if net.training else x

    return middle


def hooked_loss(net, images):
    features = []
    with net.inner.register_forward_hook(lambda *arguments: features.append(arguments[-1])):
        return net(images).view(-1).square().mean() + features[0].view(8, -1)[:, :50].square().mean()


def penalty(net, images):
    output = net(images.requires_grad_())
    (gradient,) = torch.autograd.grad(output.square().mean(), images, create_graph=net.calls > 15)
    return net(images).square().mean() + 100 * gradient.square().sum()


@needs_compiler
@pytest.mark.parametrize(
    "script",
    [
        {},
        {"middle": noisy},
        {"middle": flattened},
        {"middle": checkpointed(use_reentrant=False)},
        {"middle": checkpointed(use_reentrant=True)},
        {"loss": lambda net, images: checkpoint(net, images, use_reentrant=False).square().mean()},
        {"loss": hooked_loss},
        {"loss": lambda net, x: net(x).square().mean() + torch.vmap(net.first[0])(x[None]).square().mean()},
        {"loss": penalty},
    ],
    ids=["plain", "noise", "view", "checkpoint", "reentrant", "outer checkpoint", "hook", "vmap", "penalty"],
)
def test_the_layout_and_the_kernels_change_nothing(script, tuned, monkeypatch):
    calls, apply = [], winograd.Winograd.apply
    monkeypatch.setattr(winograd.Winograd, "apply", lambda *inputs: calls.append(1) or apply(*inputs))
    with tuned("channels-last", "kernels") as verdicts:
        ours = training(**script)
    assert verdicts["kernels"]["is_used"], verdicts
    assert len(calls) > 10
    assert_same(ours, training(**script))


def transformer_training(*middle):
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 32, 2, 2),
        nn.Flatten(2),
        nn.Linear(64, 48),
        *(middle or [nn.ReLU(inplace=True)]),
        nn.Dropout(),
    )
    net, images = nn.Sequential(*layers).double(), torch.randn(8, 3, 16, 16).double()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for _ in range(12):
        net(images).square().mean().backward()
        optimizer.step()
    with torch.inference_mode():
        return ([net.eval()(images) for _ in range(3)], net.state_dict(), torch.rand(1)), None


@needs_compiler
@pytest.mark.parametrize("error", [0, 1e-4])
def test_linear_layers_get_our_matmul_in_validation_too_unless_it_is_wrong(error, tuned, monkeypatch):
    calls, apply = [], matmul.Matmul.apply

    def counted(*inputs):
        calls.append(torch.is_inference_mode_enabled())
        return apply(*inputs) * (1 + error)

    monkeypatch.setattr(matmul, "SUITS_PROCESSOR", True)
    monkeypatch.setattr(matmul, "MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(matmul.Matmul, "apply", counted)
    with tuned("channels-last", "kernels") as verdicts:
        ours = transformer_training()
    assert list(verdicts) == ["kernels"]
    if error:
        assert "in linear, its error is" in verdicts["kernels"]["reason"]
    else:
        assert calls.count(False) > 5
        assert calls.count(True) == 2  # the first call of validation is only observed
    assert_same(ours, transformer_training())


class SelfAttention(nn.Module):
    def forward(self, x):
        heads = x.unflatten(2, (3, 16)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads.flip(2), heads, attn_mask=None, scale=0.5)


@needs_compiler
@pytest.mark.parametrize("error", [0, 1e-4])
def test_attention_gets_our_kernel_unless_it_is_wrong(error, tuned, monkeypatch):
    calls, apply = [], attention.Attention.apply
    monkeypatch.setattr(matmul, "SUITS_PROCESSOR", True)
    monkeypatch.setattr(matmul, "MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(attention, "MIN_TOKENS", 32)
    monkeypatch.setattr(attention.Attention, "apply", lambda *x: calls.append(1) or apply(*x) * (1 + error))
    with tuned("channels-last", "kernels") as verdicts:
        ours = transformer_training(SelfAttention())
    if error:
        assert "in scaled_dot_product_attention, its error is" in verdicts["kernels"]["reason"]
    else:
        assert len(calls) > 5
    assert_same(ours, transformer_training(SelfAttention()))


def writes_through_a_view(net, x):
    x = net.inner(x)
    x.view(len(x), -1)[:, :100] = 0
    return x


def writes_to_a_copy(net, x):
    x = net.inner(x)
    tokens = x.flatten(2).transpose(1, 2).contiguous()
    tokens += 1
    return x * tokens.mean()


def fails_late(net, x):
    x = net.inner(F.dropout(x, 0.3, net.training))
    assert net.calls < 18 or x.is_contiguous(), "as an extension would"
    return x


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (writes_through_a_view, "in place"),
        (writes_to_a_copy, "in place"),
        (fails_late, "AssertionError: as an extension would"),
        (lambda net, x: net.inner(x).as_strided(x.shape, torch.empty(x.shape).stride()), "as_strided"),
        (lambda net, x: Reverse.apply(net.inner(x)), "Reverse"),
    ],
)
def test_a_layout_that_would_fail_or_mislead_is_dropped(middle, reason, tuned):
    with tuned("channels-last") as verdicts:
        ours = training(middle)
    assert not verdicts["channels-last"]["is_used"]
    assert reason in verdicts["channels-last"]["reason"]
    assert_same(ours, training(middle))


def test_a_first_call_without_gradients_hides_no_autograd_function(tuned):
    def loss(net, images):
        with torch.no_grad():
            net(images)
        return net(images).square().mean()

    with tuned("channels-last") as verdicts:
        training(lambda net, x: Reverse.apply(net.inner(x)), loss)
    assert "Reverse" in verdicts["channels-last"]["reason"]


@pytest.fixture
def compiled_runs(monkeypatch):
    """Makes the compiler quick, by leaving out its code generation. Counts the calls of compiled graphs."""
    runs, compile = [], torch.compile

    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *inputs: runs.append(1) or compiled(*inputs)

    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model, backend=backend))
    torch.compiler.reset()
    return runs


def test_an_output_stays_differentiable_by_a_feature_map_that_is_returned_with_it(tuned, monkeypatch):
    def forward(net, x):
        features = net.inner(net.first(x))
        return net.last(features), features

    def loss(net, images):
        output, features = net(images)
        (saliency,) = torch.autograd.grad(output.sum(), features, retain_graph=True)
        return (saliency * features).mean() + output.square().mean()

    monkeypatch.setattr(Net, "forward", forward)
    with tuned("channels-last", "compile", compile_at_once=True) as verdicts:
        ours = training(loss=loss)
    assert all("another output" in verdicts[name]["reason"] for name in ("channels-last", "compile"))
    assert_same(ours, training(loss=loss))


def scales_its_input(net, x):
    return x.mul_(0.5)


def clamps_its_weights(net, x):
    net.last.weight.data = net.last.weight.data * 0.99
    return x


@pytest.mark.parametrize("effect", [scales_its_input, clamps_its_weights])
def test_a_call_that_cannot_be_undone_is_never_repeated(effect, tuned, monkeypatch):
    forward = Net.forward
    monkeypatch.setattr(Net, "forward", lambda net, x: forward(net, effect(net, x)))
    with tuned("channels-last", "precision", has_bf16=True, allow=["precision"]):
        ours = training(fails_late, dtype=torch.float32)
    assert_same(ours, training(fails_late, dtype=torch.float32), 1e-4)


def test_a_replay_undoes_a_momentum_update_and_spares_constant_buffers():
    net = nn.Linear(2, 2)
    net.register_buffer("positions", torch.arange(2).expand(3, 2))
    before = copy.deepcopy(net.state_dict())

    def forward(x):
        net.bias.data.mul_(0.5)
        return net(x)

    assert replay_errors([net], forward, forward, [torch.ones(1, 2)], {}) == (0, 0)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def gan():
    """Two optimizers, accumulation, a scaler, a scheduler and an EMA copy, and then what ends a script."""
    torch.manual_seed(0)
    generator, critic = Net(flattened).double(), nn.Sequential(nn.Conv2d(4, 3, 1), Net(flattened)).double()
    both = [torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9) for net in (generator, critic)]
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(both[0], 5, 0.5), torch.amp.GradScaler("cpu")
    ema, x = torch.optim.swa_utils.AveragedModel(generator), torch.randn(8, 3, 8, 8).double()
    for _ in range(16):
        for target, optimizer in enumerate(both):
            optimizer.zero_grad()
            for _ in range(2):
                scaler.scale((critic(generator(torch.randn_like(x))) - target).square().mean()).backward()
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        ema.update_parameters(copy.deepcopy(generator))
    torch.save([generator, both], io.BytesIO())
    outputs = [net.eval()(x) for net in (ema, generator, generator, torch.jit.trace(generator, x))]
    counts = []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            generator.train()(x)
        counts.append(counter.get_total_flops())
    return (outputs, critic.state_dict(), torch.rand(1)), counts


@needs_compiler
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_gan_with_the_usual_extras_trains_and_ends_the_same(tuned):
    with tuned("channels-last", "kernels", "fused") as verdicts:
        ours = gan()
    assert verdicts["kernels"]["is_used"], verdicts
    assert_same(ours, gan())


def test_a_view_that_fails_in_the_plain_script_fails_while_the_layout_is_plain(tuned):
    with tuned("fused"):
        training(steps=2)
        with pytest.raises(RuntimeError, match="view size is not compatible"):
            torch.ones(2, 3).t().view(-1)


def test_the_hooks_stop_when_the_script_captures_a_cuda_graph(tuned):
    with tuned("fused", error=repr(RuntimeError("the script captures a CUDA graph"))):
        training(steps=2)
        with pytest.raises((TypeError, AttributeError, RuntimeError)):  # there is no graph to begin
            torch.cuda.CUDAGraph.capture_begin(None)


def test_the_store_of_a_destroyed_process_group_is_let_go(monkeypatch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    try:
        group = ranks.Ranks()
        assert group._store
    finally:
        dist.destroy_process_group()
    assert group._store is None
    group.announce(1, frozenset(), is_settled=True)


@pytest.fixture
def two_ranks(monkeypatch):
    monkeypatch.setattr(ranks.Ranks, "_store", dist.HashStore())
    both = ranks.Ranks(), ranks.Ranks()
    both[1].rank = 1
    both[0].announce(1, frozenset("a"), is_settled=False)
    return both


def test_a_rank_waits_for_the_choice_of_a_step_that_rank_0_takes_too(two_ranks, monkeypatch):
    first, second = two_ranks
    first.begin_backward(2)
    monkeypatch.setattr(ranks.time, "sleep", lambda _: first.announce(2, frozenset("b"), is_settled=False))
    assert second.follow(2) == {"b"}


def test_a_rank_with_more_steps_than_rank_0_does_not_wait_for_it(two_ranks, monkeypatch):
    first, second = two_ranks
    monkeypatch.setattr(ranks.time, "sleep", lambda _: pytest.fail("it waits"))
    assert [second.follow(step) for step in (1, 2, 3)] == [{"a"}] * 3
    first.begin_backward(2)
    first.announce(2, frozenset("b"), is_settled=False)
    assert second.follow(4) == {"b"}


def test_the_scripts_own_error_is_raised_as_it_is(tuned):
    def middle(net, x):
        return x if net.calls < 15 else x.view(7, -1)

    with tuned("channels-last") as verdicts, pytest.raises(RuntimeError, match="invalid for input") as raised:
        training(middle)
    assert raised.value.__context__ is None
    assert verdicts["channels-last"]["is_used"]


@needs_compiler
def test_a_wrong_kernel_is_dropped_before_it_is_used(tuned, monkeypatch):
    apply = winograd.Winograd.apply
    monkeypatch.setattr(winograd.Winograd, "apply", lambda *inputs: apply(*inputs) * 1.0001)
    with tuned("channels-last", "kernels") as verdicts:
        ours = training()
    assert "its error is" in verdicts["kernels"]["reason"]
    assert verdicts["channels-last"]["is_used"]
    assert_same(ours, training())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: torch.optim.SGD(weights, lr=0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
        # A large epsilon keeps Adam from amplifying the rounding of a gradient that should be zero.
        lambda weights: torch.optim.AdamW(weights, eps=1e-3),
        lambda weights: torch.optim.Adam(weights, eps=1e-3, amsgrad=True),
    ],
    ids=["sgd", "adamw", "amsgrad"],
)
def test_a_fused_optimizer_leaves_the_same_state_and_groups(optimizer, device, tuned, monkeypatch):
    calls, fused = [], optimizers._fused
    monkeypatch.setattr(optimizers, "_fused", lambda *arguments: calls.append(1) or fused(*arguments))
    script = {"optimizer": optimizer, "dtype": torch.float32, "device": device}
    with tuned("fused") as verdicts:
        ours = training(**script)
    assert verdicts["fused"]["is_used"], verdicts
    assert len(calls) > 10
    assert_same(ours, training(**script), 1e-5 if device == "cpu" else 1e-3)


@pytest.mark.gpu
def test_the_layout_and_cudnns_search_on_a_gpu(tuned, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    with tuned("channels-last", "cudnn") as verdicts:
        ours = training(device="cuda")
    assert verdicts["channels-last"]["is_used"]
    assert torch.backends.cudnn.benchmark
    assert_same(ours, training(device="cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_compiled_code_is_checked_and_a_new_shape_runs_eagerly(is_right, tuned, monkeypatch):
    runs, compile = [], torch.compile

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or [each * (1 if is_right else 1.1) for each in graph(*inputs)]

    monkeypatch.setattr(torch, "compile", lambda model, **_: compile(model, backend=backend, fullgraph=True))
    torch.compiler.reset()
    with tuned("channels-last", "compile", compile_at_once=True) as verdicts:
        ours = training(flattened)
    assert verdicts["compile"]["is_used"] == is_right, verdicts
    assert len(runs) > 5 if is_right else "changes the model's outputs" in verdicts["compile"]["reason"]
    assert_same(ours, training(flattened))


def late_hook():
    steps = iter(range(100))

    def loss(net, images):
        if next(steps) == 15:
            net.inner.register_forward_hook(lambda *arguments: 2 * arguments[-1])
        value = net(images).square().mean()
        value.backward(retain_graph=True)
        return value

    return loss


def gradient_penalty():
    def loss(net, images):
        (gradient,) = torch.autograd.grad(net(images.requires_grad_()).sum(), images, create_graph=True)
        return gradient.square().mean()

    return loss


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "is_compiled"), [(late_hook, True), (gradient_penalty, False)])
def test_compiling_breaks_neither_hooks_nor_backward_passes(loss, is_compiled, tuned, compiled_runs):
    with tuned("compile", compile_at_once=True) as verdicts:
        ours = training(flattened, loss())
    assert (verdicts["compile"]["is_used"], len(compiled_runs) > 5) == (is_compiled, is_compiled), verdicts
    assert_same(ours, training(flattened, loss()))


@pytest.mark.parametrize("allow", [[], ["precision"]])
def test_a_lower_precision_needs_permission(allow, tuned):
    with tuned("precision", has_bf16=True, allow=allow) as verdicts:
        ours = training(dtype=torch.float32, steps=10)
    assert (verdicts["precision"]["is_used"], verdicts["precision"]["is_offered"]) == (bool(allow), not allow)
    plain = training(dtype=torch.float32, steps=10)
    assert (ours[0][0][-1] != plain[0][0][-1]) == bool(allow)
    assert_same(ours, plain, 0.05)


class Samples(Dataset):
    """Each is its index plus some noise, and whether a worker has loaded it."""

    def __init__(self, noise=float, in_workers=None):
        self.noise = noise
        self.in_workers = in_workers

    def __len__(self):
        return 600

    def __getitem__(self, index):
        if self.in_workers and get_worker_info() and get_worker_info().num_workers > 1 and index == 7:
            self.in_workers()
        return torch.tensor([index + self.noise()]), bool(get_worker_info())


class RareClass(Samples):
    def __getitem__(self, index):
        value, in_worker = super().__getitem__(index)
        return value + torch.rand(1) if index == 7 else value, in_worker


class Cached(Samples):
    def __getitem__(self, index):
        return vars(self).setdefault(f"sample {index}", super().__getitem__(index))


def no_connection():
    raise OSError("the worker has no connection")


def loading(dataset, batches=None, **settings):
    """Returns the samples and the draws that a script sees, and the share of batches from workers."""
    torch.manual_seed(0)
    net, seen, from_workers = nn.Linear(1, 1), [], []
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    loader = DataLoader(dataset, 20, **settings or {"shuffle": True})
    for _ in range(2):
        for values, in_worker in itertools.islice(loader, batches):
            net(values).sum().backward()
            optimizer.step()
            seen += [*values.flatten().tolist(), torch.rand(1).item()]
            from_workers.append(in_worker[0].item())
            assert not values.is_shared()
    return seen, np.mean(from_workers)


def own_generator():
    generator = np.random.default_rng(0)
    return lambda: generator.random()


@pytest.fixture
def slow_loader(monkeypatch):
    monkeypatch.setattr(loaders, "MIN_WAIT", 0)
    monkeypatch.setattr(loaders, "MIN_SHARED_MEMORY", 0)


@pytest.mark.usefixtures("slow_loader")
@pytest.mark.parametrize(
    ("dataset", "outcome"),
    [
        (Samples, "used"),
        (lambda: Samples(in_workers=no_connection), "OSError"),
        # Which error it is depends on whether the worker dies while it hands over an earlier batch.
        (lambda: Samples(in_workers=lambda: os.kill(os.getpid(), signal.SIGKILL)), "it raised"),
        (RareClass, "other random numbers"),
        (Cached, "changes the dataset"),
        (lambda: Samples(lambda: float(torch.rand(1) < 1e-6)), "other random numbers"),
        (lambda: Samples(own_generator()), "other random numbers"),
    ],
    ids=["repeatable", "failing", "killed", "rare class", "cache", "rare draws", "own generator"],
)
def test_workers_take_over_only_if_the_samples_stay_the_same(dataset, outcome, tuned, monkeypatch):
    monkeypatch.setattr(prefetch, "TIMEOUT_SECONDS", 2 if outcome == "it raised" else 60)
    with tuned("workers") as verdicts:
        seen, from_workers = loading(dataset())
    assert seen == loading(dataset())[0]
    if outcome == "used":
        assert from_workers > 0.7
    else:
        assert outcome in verdicts["workers"]["reason"]
        assert verdicts["workers"]["is_offered"] == ("random" in outcome)


class RandomOrder:
    """A sampler that draws each index only when it is asked for it."""

    def __iter__(self):
        return (torch.randint(600, ()) for _ in range(600))


@pytest.mark.usefixtures("slow_loader")
@pytest.mark.parametrize(
    ("settings", "is_used"),
    [
        (lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(0)}, True),
        (lambda: {"sampler": RandomOrder()}, False),
    ],
    ids=["own generator", "lazy"],
)
def test_an_epoch_that_is_left_early_leaves_the_sampler_as_it_would_be(settings, is_used, tuned, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_BATCHES", 20)
    with tuned("workers") as verdicts:
        seen, from_workers = loading(Samples(), batches=29, **settings())
    assert seen == loading(Samples(), batches=29, **settings())[0]
    assert (verdicts["workers"]["is_used"], from_workers > 0.7) == (is_used, is_used), verdicts


@pytest.mark.usefixtures("slow_loader")
def test_workers_do_not_share_their_position_in_a_file_that_the_dataset_does_not_hold(tuned):
    Path("values").write_bytes(bytes(range(256)))
    with open("values", "rb", buffering=0) as file:

        def noise():
            file.seek(10)
            time.sleep(1e-4)
            return float(file.read(1)[0])

        with tuned("workers") as verdicts:
            seen, _ = loading(Samples(noise))
        assert verdicts["workers"]["is_used"], verdicts
        assert seen == loading(Samples(noise))[0]


@pytest.mark.usefixtures("slow_loader")
def test_with_permission_workers_draw_other_numbers_for_the_same_samples(tuned):
    dataset = Samples(lambda: torch.rand(1).item() / 2)
    with tuned("workers", allow=["workers"]):
        seen, from_workers = loading(dataset)
    assert from_workers > 0.7
    first_epoch = [value for position, value in enumerate(seen[:630]) if position % 21 < 20]
    assert sorted(map(int, first_epoch)) == list(range(600))
    assert len({value % 1 for value in seen[:630]} & {value % 1 for value in seen[630:]}) < 50
