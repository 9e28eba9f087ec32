"""The optimised layers and optimizers written in Python, compared with torch's."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from recipes import recipe
from stock import cifarnet
from torchvision.ops import MultiScaleRoIAlign

from abreast.engine.backend import Backend
from abreast.engine.randomness import PortableRandom
from abreast.models.small import CifarNet, ResponseNorm
from abreast.optim.optimizers import Optimizer, ParamGroup, ParamView, orthogonalise
from abreast.optim.table import OPTIMIZERS
from abreast.tasks.detect.models.layers import BoxPooling

CPU = torch.device("cpu")


def with_gradients(function, *inputs):
    output = function(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    return output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream)


def test_local_response_norm_matches_torch():
    x = (30 * torch.randn(2, 64, 3, 3, dtype=torch.float64)).requires_grad_()
    plain = torch.nn.LocalResponseNorm(9, alpha=0.001)
    torch.testing.assert_close(with_gradients(ResponseNorm(64), x), with_gradients(plain, x))


def test_the_benchmarks_cifarnet_matches_the_built_in_one():
    ours, theirs = CifarNet(10, (32, 32)).double().eval(), cifarnet(10).double().eval()
    state = dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True))
    state["9.weight"] = (
        state["9.weight"].view(384, 8, 8, 64).permute(0, 3, 1, 2).flatten(1)
    )  # we flatten as TF does
    theirs.load_state_dict(state)
    images = 5 * torch.randn(2, 3, 32, 32, dtype=torch.float64)
    torch.testing.assert_close(ours(images), theirs(images))


@pytest.fixture
def draws():
    torch.manual_seed(0)
    plan = SimpleNamespace(precision="fp32", layout="contiguous")
    return PortableRandom(Backend(CPU, plan, recipe()))


def test_portable_random_numbers_are_uniform_and_uncorrelated(draws):
    square = draws.uniform((999, 1000), CPU)
    assert 0 < square.min() < square.max() < 1
    assert square.histc(10, 0, 1).sub(99_900).abs().max() < 1500  # five standard deviations
    for lines in (square, square.T):
        assert (lines.corrcoef() - torch.eye(len(lines))).abs().max() < 0.2  # six


def test_portable_random_layers_keep_their_meaning(draws):
    with draws:
        dropped, channels = F.dropout(torch.ones(300, 300), 0.2), F.dropout2d(torch.ones(90, 90, 2, 2), 0.5)
        noise, untouched = (
            torch.randn(300, 300, dtype=torch.float64),
            F.dropout(torch.ones(9), training=False),
        )
    assert (dropped.unique().tolist(), channels.unique().tolist()) == ([0, 1.25], [0, 2])
    assert channels.std((2, 3)).max() == 0
    assert untouched.min() == 1
    assert noise.dtype == torch.float64
    found = [x.item() for x in (dropped.mean(), channels.mean(), noise.mean(), noise.std())]
    assert found == pytest.approx([1, 1, 0, 1], abs=0.04)


@pytest.mark.parametrize("high", [6, 10**6, 2**62])
def test_random_integers_are_even_and_the_same_however_they_are_asked_for(draws, high):
    like = torch.empty(4, 8, 8, 8, dtype=torch.int64)

    def drawn(function, *arguments, **options):
        """With the number that is drawn next, which a use of torch's own generator would change."""
        torch.manual_seed(0)
        with draws:
            return function(*arguments, **options).tolist(), torch.rand(1).item()

    expected = drawn(torch.randint_like, like, 2, high)
    values = torch.tensor(expected[0]).flatten() - 2
    for quarters in (values // ((high + 1) // 4), values % 4):
        assert quarters.bincount().tolist() == pytest.approx([512] * 4, abs=100)  # five standard deviations
    assert drawn(torch.randint_like, like.contiguous(memory_format=torch.channels_last), 2, high) == expected
    assert drawn(torch.randint_like, like.bool(), low=2, high=high, dtype=torch.int64) == expected
    assert drawn(torch.randint, 2, high, like.shape, device=CPU, generator=None) == expected
    assert drawn(torch.randint, 2, high, size=like.shape, device=CPU) == expected
    assert drawn(torch.randint_like, like, high - 2)[0] == values.view_as(like).tolist()


def test_only_a_generator_of_one_s_own_is_left_to_torch(draws):
    def drawn(**options):
        torch.manual_seed(0)
        with draws:
            return torch.randn(9, **options).tolist()

    assert drawn(generator=None) == drawn()
    assert drawn(generator=torch.default_generator) == torch.randn(9, generator=torch.manual_seed(0)).tolist()


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("sgd", lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.01)),
        ("adamw", lambda weights: torch.optim.AdamW(weights, 0.1, weight_decay=0.01)),
        ("muon", lambda weights: torch.optim.AdamW(weights, 0.1, weight_decay=0.01)),  # on so thin a matrix
        ("rmsprop", lambda weights: torch.optim.RMSprop(weights, 0.1, 0.9, 1e-3, 0.01, momentum=0.9)),
    ],
)
def test_each_optimizer_matches_torch_and_a_skipped_step_changes_no_state(name, plain):
    theirs = torch.randn(5, 7, requires_grad=True)
    ours, theirs.grad = theirs.detach().clone(), torch.zeros(5, 7)
    slots = [torch.zeros(5, 7) for _ in OPTIMIZERS[name].slots]
    optimizer = Optimizer(
        [ParamView(ours, theirs.grad, slots, True, 0)],
        recipe(optimizer=name, momentum=0.9, weight_decay=0.01),
        [0],
    )
    reference = plain([theirs])
    for step in range(5):
        theirs.grad.normal_()
        optimizer.set_lr(0.1)
        optimizer.step(torch.tensor(step == 2), torch.ones(1), doubtful=())
        if step != 2:
            reference.step()
    torch.testing.assert_close(ours, theirs.detach())


@pytest.mark.parametrize("shape", [(40, 8, 3, 3), (96, 32)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_matches_torch_and_reads_the_skip_flag_from_a_tensor(shape, layout):
    torch.manual_seed(0)
    start = torch.randn(shape).contiguous(
        memory_format=layout if len(shape) == 4 else torch.contiguous_format
    )
    ours, gradient, slots = (
        start.clone(),
        torch.zeros_like(start),
        [[torch.zeros_like(start)] for _ in "ab"],
    )
    group = ParamGroup([ours], [gradient], slots, [torch.tensor(0.0)], recipe(momentum=0.8).optimizer, 0.01)
    theirs = start.flatten(1).clone().requires_grad_()
    reference = torch.optim.Muon([theirs], 0.1, 0.01, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    for step in range(5):
        theirs.grad = gradient.normal_().add_(torch.nan if step == 2 else 0).flatten(1).clone()
        OPTIMIZERS["muon"].load()(group, 0.1, torch.tensor(float(step == 2)))
        if step != 2:
            reference.step()
    moved = theirs.detach() - start.flatten(1)
    assert ((ours - start).flatten(1) - moved).norm() < 0.05 * moved.norm()  # torch iterates in bf16


def test_muons_iterations_stay_stable_on_a_gradient_of_low_rank():
    torch.manual_seed(0)
    gradient = torch.randn(256, 3) @ torch.randn(3, 2304) + 1e-3 * torch.randn(256, 2304)
    # The difference is 2e-4, of a result whose norm is 1.3. The margin is for another BLAS's order of sums.
    assert (orthogonalise(gradient) - orthogonalise(gradient.double())).norm() < 2e-3
    assert torch.linalg.svdvals(orthogonalise(gradient)).max() < 1.25
    assert not orthogonalise(torch.zeros(32, 64)).any()


@pytest.mark.parametrize("names", [["0"], ["0", "1", "2"]])
def test_box_pooling_matches_torchvision(names):
    torch.manual_seed(0)
    maps = {
        str(n): torch.randn(3, 5, 64 >> n, 96 >> n, dtype=torch.float64, requires_grad=True) for n in range(4)
    }
    starts = [torch.rand(count, 2, dtype=torch.float64) * 700 - 60 for count in (40, 0, 25)]
    boxes = [torch.cat([start, start + 600 * torch.rand_like(start) ** 3], 1) for start in starts]
    original, results = MultiScaleRoIAlign(names, (7, 5), 2), []
    for pooling in (original, BoxPooling(original)):
        pooled = pooling(maps, boxes, [(512, 768)] * 3)
        results.append([pooled, *torch.autograd.grad(pooled.square().sum(), [maps[name] for name in names])])
    torch.testing.assert_close(*results)
