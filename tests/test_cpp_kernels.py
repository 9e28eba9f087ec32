"""Our C++ kernels against torch's, alone and in whole runs, and a machine that cannot build them."""

import functools
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import answer, events, model_bytes, notes, refusal, train, train_arguments, weights
from test_python_kernels import with_gradients

from abreast.hardware.machine import compiler_command, this_machine
from abreast.kernels import jit, matmul
from abreast.kernels.substitutes import Substitutes, usable_kernels
from abreast.models.profiling.operators import flops_of, has_flops, kind_of
from abreast.runs.compute_profile import ATTENTION
from abreast.runs.folder import open_run

pytestmark = pytest.mark.skipif(not compiler_command(), reason="needs g++")


@pytest.fixture(autouse=True)
def matmul_on_any_processor(monkeypatch):
    monkeypatch.setattr(matmul, "SUITS_PROCESSOR", True)
    monkeypatch.setattr(matmul, "MIN_MULTIPLICATIONS", 0)


def substituted(function, name=""):
    """Wraps `function` to run on our kernels. It fails unless the output's grad_fn has `name` in its name."""

    def call(*inputs):
        with Substitutes(kernels=True, winograd=True, emit=pytest.fail):
            output = function(*inputs)
        assert name in type(output.grad_fn).__name__
        return output

    return call


def random_tensor(*shape, dtype=torch.float64):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    return (
        values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values
    ).requires_grad_()


def assert_same(function, name, *inputs):
    ours, theirs = (with_gradients(f, *inputs) for f in (substituted(function, name), function))
    # In fp64 the largest difference is 1e-11. A single constant held in fp32 would make it 1e-6.
    torch.testing.assert_close(ours, theirs, atol=1e-9, rtol=1e-9)


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize(
    "shape", [(33, 32, 3, 3), (13, 96, 7, 7), (5, 64, 14, 23), (1, 32, 50, 41), (9, 416, 7, 7)]
)
def test_winograd_matches_torchs_convolution(shape, size):
    inputs = random_tensor(*shape), random_tensor(64, shape[1], size, size), random_tensor(64)
    assert_same(functools.partial(F.conv2d, padding=size // 2), "Winograd", *inputs)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("shape", "outputs"), [((288, 64), 32), ((3, 101, 300), 275), ((4, 29, 31, 17), 21), ((257, 2100), 16)]
)
def test_the_matmul_matches_torchs_linear_layer(shape, outputs):
    inputs = random_tensor(*shape), random_tensor(outputs, shape[-1]), random_tensor(outputs)
    assert_same(F.linear, "Matmul", *inputs)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("shape", [(5, 43, 15, 22), (3, 16, 32, 31)])
def test_the_matmul_matches_torchs_convolution(shape, size, stride):
    inputs = random_tensor(*shape), random_tensor(130, shape[1], size, size), random_tensor(130)
    assert_same(functools.partial(F.conv2d, stride=stride, padding=size // 2), "DenseConv", *inputs)


@pytest.mark.parametrize("requires_grad", [(True, False), (False, True)])
def test_the_matmul_takes_any_strides_and_its_output_may_be_changed(requires_grad):
    def gradient(linear):
        x, weight = random_tensor(600, 90)[::2, 1::2], random_tensor(45, 50).T
        inputs = [t.detach().requires_grad_(each) for t, each in zip((x, weight), requires_grad, strict=True)]
        outputs = linear(*inputs, random_tensor(100)[::2]).add_(1)
        return outputs, torch.autograd.grad(outputs.sum(), inputs[requires_grad.index(True)])

    torch.testing.assert_close(gradient(substituted(F.linear, "Matmul")), gradient(F.linear))


def heads(batch, count, tokens, features, dtype=torch.float64):
    """Laid out as a transformer's are, with the tokens outside the heads."""
    values = random_tensor(batch, tokens, count * features, dtype=dtype).detach()
    return values.unflatten(2, (count, features)).transpose(1, 2).requires_grad_()


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("queries", "keys", "features", "scale"), [(64, 64, 16, None), (65, 97, 43, 3.0), (300, 257, 64, None)]
)
def test_attention_matches_torchs(queries, keys, features, scale):
    query, key = heads(2, 3, queries, features), heads(2, 3, keys, features).flip(3).detach()
    value = heads(1, 3, keys, features).detach().expand(2, -1, -1, -1)
    attend = functools.partial(F.scaled_dot_product_attention, scale=scale)
    assert_same(attend, "Attention", query, key.requires_grad_(), value.requires_grad_())
    assert substituted(attend)(query, key, value).stride() == attend(query, key, value).stride()


def test_attention_in_fp32_takes_scores_far_apart_and_keeps_a_nan_in_its_row():
    query, key = 30 * heads(1, 2, 70, 16, torch.float32).detach(), heads(1, 2, 75, 16, torch.float32)
    query[0, 1, 5, 3] = torch.nan
    found = substituted(F.scaled_dot_product_attention, "Attention")(query, key, key)
    expected = (query.double() @ key.double().mT / 4).softmax(-1) @ key.double()
    assert found.isnan().sum() == 16
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0, :, :1].detach().expand(64, 64).mT),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, scale=-1.0),
        lambda x: F.scaled_dot_product_attention(x, x[:1], x[:1]),
        lambda x: F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], enable_gqa=True),
        lambda x: F.scaled_dot_product_attention(x, x, x[..., :16]),
        lambda x: F.scaled_dot_product_attention(x[..., ::2], x[..., ::2], x[..., ::2]),
        lambda x: F.scaled_dot_product_attention(x[0], x[0], x[0]),
    ],
)
def test_other_kinds_of_attention_are_left_to_torch(attend):
    x = heads(2, 2, 64, 32)
    assert substituted(attend)(x).equal(attend(x))


def test_attention_has_the_second_derivative_of_its_formula():
    def gradients_of_penalty(attend):
        inputs = heads(1, 2, 64, 16), heads(1, 2, 65, 16), heads(1, 2, 65, 16).flip(3)
        gradients = torch.autograd.grad(attend(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    torch.testing.assert_close(
        gradients_of_penalty(substituted(F.scaled_dot_product_attention, "Attention")),
        gradients_of_penalty(lambda query, key, value: (query @ key.mT / 4).softmax(-1) @ value),
    )


def test_a_profile_counts_attention_as_it_does_torchs():
    def flops(attend):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            attend(*[heads(2, 3, 64, 16)] * 3).sum().backward()
        events = [each for each in profile.function_events if has_flops(each.name)]
        events = [each for each in events if kind_of(each.name) == ATTENTION]
        return [flops_of(each.name, each.input_shapes, each.concrete_inputs) for each in events]

    ours = flops(substituted(F.scaled_dot_product_attention, "Attention"))
    assert len(ours) == 2
    assert ours == flops(F.scaled_dot_product_attention)


def test_the_matmul_gives_the_same_bits_with_any_number_of_threads():
    inputs = [random_tensor(*shape, dtype=torch.float32) for shape in ((2100, 300), (70, 300), (70,))]
    before, results = torch.get_num_threads(), []
    for count in (1, 7):
        torch.set_num_threads(count)
        results.append(with_gradients(substituted(F.linear, "Matmul"), *inputs)[:3])
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_matmul_leaves_a_call_with_out_to_torch():
    x, weight, out = torch.randn(300, 32), torch.randn(32, 32), torch.zeros(300, 32)
    substituted(functools.partial(F.linear, out=out))(x, weight)
    assert out.equal(F.linear(x, weight))


def test_the_matmul_leaves_autocast_and_vmap_to_torch():
    x, weight = random_tensor(2, 300, 32, dtype=torch.float32), random_tensor(32, 32, dtype=torch.float32)
    for linear in (torch.autocast("cpu")(F.linear), torch.vmap(F.linear, (0, None))):
        torch.testing.assert_close(substituted(linear)(x, weight), linear(x, weight), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "function", "weight_shape"),
    [
        ("Winograd", lambda x, weight: F.conv2d(x, weight, padding=1), (32, 32, 3, 3)),
        ("Depthwise", lambda x, weight: F.conv2d(x, weight, None, 2, (1, 0), 1, 32), (32, 1, 3, 3)),
        ("Matmul", F.linear, (20, 33)),
        ("DenseConv", F.conv2d, (20, 32, 1, 1)),
        ("DenseConv", lambda x, weight: F.conv2d(x, weight / 10, None, 2, 1), (128, 32, 3, 3)),
        ("_BatchNorm", lambda x, weight: F.batch_norm(x, None, None, weight, training=True), (32,)),
        ("_MaxPool", lambda x, weight: F.max_pool2d(x * weight, 3, 2, 1), (1,)),
    ],
)
def test_a_gradient_penalty_gets_torchs_second_derivative(name, function, weight_shape):
    def gradients_of_penalty(function):
        inputs = random_tensor(4, 32, 32, 33), random_tensor(*weight_shape)
        gradients = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().mean() for gradient in gradients), inputs)

    torch.testing.assert_close(
        gradients_of_penalty(substituted(function, name)), gradients_of_penalty(function)
    )


@pytest.mark.parametrize("requires_grad", [(True, False), (False, True)])
@pytest.mark.parametrize(
    ("name", "groups", "size"), [("Winograd", 1, 3), ("Depthwise", 32, 3), ("DenseConv", 1, 1)]
)
def test_convolutions_take_any_strides_and_frozen_parts(name, groups, size, requires_grad):
    x = random_tensor(4, 64, 13, 13)[:, 32:, 1:]
    weight = random_tensor(32, 32 // groups, size, size).contiguous()
    inputs = (
        tensor.detach().requires_grad_(required)
        for tensor, required in zip((x, weight), requires_grad, strict=True)
    )
    assert_same(functools.partial(F.conv2d, padding="same", groups=groups), name, *inputs)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (3, 2, 0), (7, 1, 3), (7, 2, (2, 6))]
)
@pytest.mark.parametrize("shape", [(2, 16, 8, 3), (3, 43, 15, 22)])
def test_depthwise_matches_torchs_convolution(shape, size, stride, padding):
    inputs = random_tensor(*shape), random_tensor(shape[1], 1, size, size), random_tensor(shape[1])
    assert_same(
        functools.partial(F.conv2d, stride=stride, padding=padding, groups=shape[1]), "Depthwise", *inputs
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_has_the_same_gradients_and_statistics(affine):
    x = (random_tensor(5, 43, 25, 27) + 100).detach().requires_grad_()
    ours, theirs = (torch.nn.BatchNorm2d(43, momentum=0.3, affine=affine).double() for _ in "ab")
    results = []
    for norm, function in ((ours, substituted(ours, "_BatchNorm")), (theirs, theirs)):
        for parameter in norm.parameters():
            parameter.data.copy_(random_tensor(43))
        results.append(with_gradients(lambda x, *_, function=function: function(x), x, *norm.parameters()))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("size", "padding"), [(2, 0), (2, 1), (3, 0), (3, 1)])
def test_pooling_breaks_ties_as_torch_does_and_keeps_a_nan(size, padding):
    x = random_tensor(5, 43, 25, 28).round().detach().requires_grad_()
    pool = functools.partial(F.max_pool2d, kernel_size=size, stride=2, padding=padding)
    assert_same(pool, "MaxPool", x)
    x.data[:, :, 4, 6] = torch.nan
    torch.testing.assert_close(substituted(pool, "MaxPool")(x), pool(x), equal_nan=True)


def convolution(size, groups=1):
    shapes = (4, 64, 26, 26), (64, 64 // groups, size, size)
    return functools.partial(F.conv2d, padding=size // 2, groups=groups), shapes


def self_attention(x):
    x = x.unflatten(0, (2, 3))
    return F.scaled_dot_product_attention(x, x.flip(2), x.flip(3))


CASES = {
    "winograd 3": convolution(3),
    "winograd 5": convolution(5),
    "depthwise": convolution(3, 64),
    "1x1": convolution(1),
    "norm": (lambda x, weight: F.batch_norm(x, None, None, weight, None, True), ((4, 64, 26, 26), (64,))),
    "pooling": (functools.partial(F.max_pool2d, kernel_size=2), ((4, 64, 26, 26),)),
    "attention": (self_attention, ((6, 70, 16),)),
}


# Bounds on the relative error against fp64, for the output and each gradient. They are absolute, because
# the error of torch's own kernels varies with the processor. Ours sum in one order on every processor, and
# each bound is about twice the error that was measured.
MAX_ERROR = {
    torch.float32: {
        "winograd 3": 1.5e-6,
        "winograd 5": 6e-6,  # its transforms magnify rounding four times as much as those of 3x3
        "depthwise": 1e-6,
        "1x1": 1e-6,
        "norm": 1e-6,
        "pooling": 0.0,
        "attention": 6e-7,
    },
    # Rounding the incoming gradient and the result to bf16 alone gives 2.4e-3.
    torch.bfloat16: {
        # With AVX-512's bf16 instructions the transformed tiles are rounded too, which gives 1.1e-2.
        "winograd 3": 2e-2 if this_machine().bf16 else 4e-3,
        "winograd 5": 4e-3,
        "depthwise": 4e-3,
        "1x1": 8e-3,  # in bf16 this is torch's kernel
        "norm": 4e-3,
        "pooling": 4e-3,
        "attention": 8e-3,  # the attention weights are rounded to bf16 as well
    },
}


def relative_error(case, dtype):
    """Returns the largest error against fp64 among our kernel's output and gradients."""
    function, shapes = CASES[case]

    def mixed(x, *weights):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return function(x, *weights)

    x = random_tensor(*shapes[0], dtype=dtype)
    if case == "norm":  # a mean far from zero shows any cancellation in the variance
        x = (x + 10).detach().requires_grad_()
    inputs = x, *(random_tensor(*shape, dtype=torch.float32) for shape in shapes[1:])
    ours, theirs = (with_gradients(f, *inputs) for f in (substituted(mixed), mixed))
    assert [result.dtype for result in ours] == [result.dtype for result in theirs]
    truths = with_gradients(function, *(x.double() for x in inputs))
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, truths, strict=True))


@pytest.mark.parametrize("dtype", MAX_ERROR, ids=str)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_kernel_is_as_accurate_as_its_dtype_allows(case, dtype):
    assert relative_error(case, dtype) <= MAX_ERROR[dtype][case]


@pytest.fixture
def empty_library_cache():
    jit.library.cache_clear()
    yield
    jit.library.cache_clear()


def miscompiler(factor):
    """Returns a $CXX that builds Winograd with one coefficient of its transforms off by `factor`."""
    folder = Path(shutil.copytree(Path(jit.__file__).parent, "wrong")).absolute()
    source, right = folder / "winograd.cpp", "result.at[TILE - 1][TERMS - 1] = 1;"
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, right.replace("= 1;", f"= {factor};")))
    script = folder / "compile.sh"
    script.write_text(f'exec {shlex.join(compiler_command())} "${{@/*winograd.cpp/{source}}}"')
    return f"bash {script}"


@pytest.mark.usefixtures("empty_library_cache")
@pytest.mark.parametrize(
    ("case", "dtype", "factor"),
    [
        ("winograd 3", torch.float32, 1.00001),
        ("winograd 5", torch.float32, 1.00001),
        ("winograd 5", torch.bfloat16, 1.01),
    ],
)
@pytest.mark.slow
def test_the_bounds_catch_one_coefficient_that_is_slightly_off(monkeypatch, case, dtype, factor):
    monkeypatch.setenv("CXX", miscompiler(factor))
    assert relative_error(case, dtype) > MAX_ERROR[dtype][case]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86's instructions")
@pytest.mark.usefixtures("empty_library_cache")
@pytest.mark.parametrize("disabled", ["avx512f", "avx"])
@pytest.mark.slow
def test_narrower_simd_vectors_give_the_same_result(monkeypatch, disabled):
    monkeypatch.setenv("CXX", f"{' '.join(compiler_command())} -mno-{disabled}")
    for case in ("winograd 3", "depthwise", "pooling"):
        assert relative_error(case, torch.bfloat16) <= MAX_ERROR[torch.bfloat16][case]
    for case in ("1x1", "attention"):
        assert relative_error(case, torch.float32) <= MAX_ERROR[torch.float32][case]


@pytest.mark.usefixtures("empty_library_cache")
def test_a_kernel_for_the_backward_pass_that_cannot_be_built_leaves_the_layer_to_torch(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    inputs, said = (random_tensor(4, 16, 16, 16), random_tensor(128, 16, 3, 3)), []
    strided = functools.partial(F.conv2d, stride=2, padding=1)
    with Substitutes(kernels=True, winograd=True, emit=said.append):
        found = with_gradients(strided, *inputs)
    torch.testing.assert_close(found, with_gradients(strided, *inputs))
    assert ["cannot be built" in text for text in said] == [True]


@pytest.mark.usefixtures("empty_library_cache")
@pytest.mark.parametrize("cache", ["damaged", "unwritable"])
def test_a_corrupt_kernel_cache_is_rebuilt(monkeypatch, cache):
    monkeypatch.setenv("ABREAST_CACHE", "first")
    jit.library("norm", torch.float32, 0)
    jit.library.cache_clear()
    (built,) = Path("first/kernels").glob("*.so")
    damaged = Path("second/kernels", built.name) if cache == "damaged" else Path("second")
    damaged.parent.mkdir(parents=True, exist_ok=True)
    damaged.write_bytes(bytes(100))
    monkeypatch.setenv("ABREAST_CACHE", "second")
    assert jit.library("norm", torch.float32, 0).moments


@pytest.mark.parametrize(
    "faulty",
    [
        lambda x: F.conv2d(x, random_tensor(32, 32, 3, 3), padding=1),
        lambda x: F.conv2d(x, random_tensor(64, 64, 3, 3), random_tensor(32), padding=1),
        lambda x: F.conv2d(x, random_tensor(64, 1, 3, 3), groups=32),
        lambda x: F.batch_norm(x, None, None, random_tensor(32), None, True),
        lambda x: F.conv2d(x, random_tensor(32, 64, 1, 1, dtype=torch.float32)),
        lambda x: F.linear(x, random_tensor(32, 64)),
        lambda x: F.linear(x, random_tensor(32, 26), random_tensor(26)),
    ],
)
def test_an_invalid_call_raises_torchs_error(faulty):
    with pytest.raises(RuntimeError):
        substituted(faulty)(random_tensor(4, 64, 26, 26))


WHOLE = "--model nets:every_kernel --image-size 32 --batch-size 16 --slice-size 8 --steps 3 --optimizer sgd"
TORCH_KERNELS = "--no-kernels --no-winograd"


@pytest.fixture(scope="module")
def by_torch(colours, tmp_path_factory):
    return train(
        colours, tmp_path_factory.mktemp("by_torch") / "run", f"{WHOLE} --precision fp32 {TORCH_KERNELS}"
    )["run"]


@pytest.mark.parametrize("plan", ["--replicas 1 --threads 2", "--recompute", "--replicas 1 --compile"])
@pytest.mark.slow
def test_custom_kernels_do_not_change_a_runs_result(colours, by_torch, plan):
    train(colours, "run", f"{WHOLE} --precision fp32 --kernels --winograd {plan}")
    assert "go on without" not in notes("run")
    assert model_bytes("run") != model_bytes(by_torch)
    # The difference is 8e-7. The margin is for torch's kernels, which differ between processors.
    torch.testing.assert_close(weights("run"), weights(by_torch), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_a_model_with_built_in_activation_checkpointing_reuses_the_same_rng_and_kernels(colours):
    for name in ("dropping", "checkpointing"):
        train(colours, name, f"{WHOLE} --precision fp32 --replicas 1 --model nets:{name}_kernels")
    trained = (
        {k: v for k, v in weights(run).items() if k.endswith("weight")}
        for run in ("dropping", "checkpointing")
    )
    torch.testing.assert_close(*trained)


def test_one_batch_norm_may_see_a_small_map_and_then_a_large_one():
    def both(norm, x):
        return norm(x[:, :, :2, :2]).square().sum() + norm(x).square().sum()

    ours, theirs = (functools.partial(both, torch.nn.BatchNorm2d(64).double()) for _ in "ab")
    x = random_tensor(4, 64, 26, 26)
    torch.testing.assert_close(with_gradients(substituted(ours), x), with_gradients(theirs, x))


@pytest.mark.slow
def test_a_compiled_frozen_backbone_still_lets_its_head_learn(colours):
    flags = f"{WHOLE} --precision fp32 --freeze backbone --views 0 --replicas 1"
    train(colours, "run", f"{flags} --compile")
    train(colours, "plain", f"{flags} {TORCH_KERNELS}")
    assert "go on without" not in notes("run")
    # The difference is 7e-9. The margin is for the compiler's code, which differs between processors.
    torch.testing.assert_close(weights("run"), weights("plain"), atol=1e-6, rtol=1e-6)


@pytest.mark.slow
def test_without_tuning_the_kernels_are_checked_once_and_the_check_leaves_no_trace(colours):
    flags, env = f"{WHOLE} --precision fp32 --no-rebalance", {"ABREAST_CACHE": Path("cache").absolute()}
    train(colours, "checked", flags, env=env)
    train(colours, "again", flags, env=env)
    train(colours, "unchecked", f"{flags} --kernels --winograd")
    seconds = [events(run, "started")[0]["planning_seconds"] for run in ("checked", "again", "unchecked")]
    assert [each > 0 for each in seconds] == [True, False, False]
    assert not open_run(Path("checked")).plan().decisions
    assert model_bytes("checked") == model_bytes("again") == model_bytes("unchecked")


@pytest.mark.slow
def test_without_tuning_a_wrong_kernel_is_dropped_with_the_reason(colours):
    flags = f"{WHOLE} --precision fp32 --replicas 1"
    train(colours, "run", flags, env={"CXX": miscompiler(1.01)})
    plan = open_run(Path("run")).plan()
    (decision,) = plan.decisions
    assert (plan.kernels, plan.winograd) == (True, False)
    assert (decision.option, decision.taken) == ("Winograd", False)
    assert decision.reason.startswith("its error is")
    train(colours, "without", f"{flags} --no-winograd")
    assert model_bytes("run") == model_bytes("without")


@pytest.mark.slow
def test_a_broken_compiler_falls_back_to_torch(colours, by_torch):
    broken = {"CXX": f"{' '.join(compiler_command())} -include no-such-file.h"}
    train(colours, "run", f"{WHOLE} --precision fp32", env=broken)
    assert "Our kernels cannot be built here" in notes("run")
    assert "no-such-file.h" in notes("run")
    assert model_bytes("run") == model_bytes(by_torch)
    assert answer("eval", "run", "--devices=cpu", env=broken)["images"] == 21


@pytest.mark.slow
def test_custom_kernels_are_not_planned_without_a_compiler(colours):
    absent = {"CXX": "no-such-compiler"}
    train(colours, "run", f"{WHOLE} --replicas 1 --steps 1", env=absent)
    plan = open_run(Path("run")).plan()
    assert (plan.kernels, plan.winograd) == (False, False)
    assert "need Linux and g++" in refusal(
        *train_arguments(colours, "pinned", f"{WHOLE} --kernels"), env=absent
    )


def test_a_model_without_convolutions_has_its_matmuls_checked():
    assert "kernels" in usable_kernels(torch.nn.Linear(256, 256))
    assert not usable_kernels(torch.nn.Linear(256, 3))
