"""Checks that an option computes what the plain script does, without disturbing the script."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..hardware.random_state import RandomState
from ..kernels.torch_internals import registered_buffers, tensor_version, tree_leaves, tree_map_only
from ..models.nested import tensors_in
from ..planner.tolerance import error_problem

# A call is checked on this corner of its input, since fp64 is slow.
SAMPLE_IMAGES = 2
SAMPLE_PIXELS = 24
# The planner's rule is for a whole step. A single plain call may be far more exact than that, so its error
# counts as at least this. Torch's own batch norm sums in fp64 if contiguous, but in fp32 if channels-last.
MIN_CALL_ERROR = 1e-6
MIN_BATCH_NORM_ERROR = 1e-5

Results = tuple[list[Tensor], list[Tensor]]  # the outputs, and the gradients of the inputs


def relative_error(values: Sequence[Tensor], truths: Sequence[Tensor]) -> float:
    pairs = [
        (value.detach().double(), truth.detach().double())
        for value, truth in zip(values, truths, strict=True)
    ]
    difference = sum(float((value - truth).square().sum()) for value, truth in pairs)
    return float((difference / max(sum(float(truth.square().sum()) for _, truth in pairs), 1e-300)) ** 0.5)


def with_gradients(outputs: list[Tensor], inputs: Sequence[Tensor], *, retain_graph: bool = False) -> Results:
    """Adds the gradient of a fixed random projection of the outputs. No `.grad` is changed."""
    generator = torch.Generator().manual_seed(0)
    roots = [output for output in outputs if output.requires_grad]
    seeds = [torch.randn(root.shape, generator=generator, device="cpu").to(root) for root in roots]
    gradients = torch.autograd.grad(roots, inputs, seeds, retain_graph=retain_graph, materialize_grads=True)
    return [output.detach() for output in outputs], list(gradients)


def call_problem(plain: Callable[..., Tensor], fast: Callable[..., Tensor], args: Any, kwargs: Any) -> str:
    """Returns what is wrong with `fast` as a stand-in for one of torch's layer functions, or ""."""
    inputs, *others = args
    is_norm = plain is torch.nn.functional.batch_norm
    statistics = (1, 2) if is_norm else ()

    def results(function: Callable[..., Tensor], sample: Tensor, is_exact: bool = False) -> Results:
        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to(torch.float64 if is_exact else tensor.dtype, copy=True)

        arguments, keywords = tree_map_only(Tensor, copy, ([sample.contiguous(), *others], kwargs))
        running = tensors_in([arguments[index] for index in statistics if index < len(arguments)])
        leaves = [
            t.requires_grad_() for t in tensors_in((arguments, keywords)) if not any(t is r for r in running)
        ]
        return with_gradients([function(*arguments, **keywords), *running], leaves)

    with _isolated():
        is_images = inputs.ndim == 4 and plain is not torch.nn.functional.scaled_dot_product_attention
        sample = inputs[:SAMPLE_IMAGES, :, :SAMPLE_PIXELS, :SAMPLE_PIXELS] if is_images else inputs
        try:
            reference = results(plain, sample)
        except RuntimeError:  # the window is larger than that
            sample = inputs[:SAMPLE_IMAGES]
            reference = results(plain, sample)
        if not all(tensor.isfinite().all() for tensor in tensors_in(reference)):  # as when fp16 overflows
            return ""
        truth = results(plain, sample, is_exact=True)
        output_error, gradient_error = _errors(reference, truth)
        output_error = max(output_error, MIN_BATCH_NORM_ERROR if is_norm else MIN_CALL_ERROR)
        return error_problem(_errors(results(fast, sample), truth), (output_error, gradient_error))


def _errors(results: Results, truth: Results) -> tuple[float, float]:
    return relative_error(results[0], truth[0]), relative_error(results[1], truth[1])


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Records gradients, even during validation, and hides them from activation checkpointing."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def replay_errors(
    modules: Sequence[nn.Module], plain: Callable[..., Any], fast: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[float, float]:
    """Runs a whole model both ways, and returns how far the outputs and the gradients differ.

    Raises ValueError if the two draw different random numbers.
    """
    parameters = [parameter for parameter in modules[0].parameters() if parameter.requires_grad]
    snapshot, both, random_states = Snapshot(modules, with_weights=True), [], []
    for function in (plain, fast):
        arguments, keywords = tree_map_only(
            Tensor, lambda t: t.detach().requires_grad_(t.requires_grad).clone(), (args, kwargs)
        )
        try:
            with _isolated():
                outputs = [t for t in tensors_in(function(*arguments, **keywords)) if t.is_floating_point()]
                # A compiled backward pass allows `retain_graph` only if its first call had it.
                both.append(with_gradients(outputs, parameters, retain_graph=True))
                del outputs
            random_states.append(RandomState.capture(snapshot.devices))
        finally:
            snapshot.restore()
    if random_states[0] != random_states[1]:
        raise ValueError("other random numbers are drawn")
    return _errors(both[1], both[0])


class Snapshot:
    """All that a forward pass usually changes: random generators, running statistics and attributes."""

    def __init__(self, modules: Sequence[nn.Module], *, with_weights: bool = False) -> None:
        buffers = list(map(registered_buffers, modules))
        self._dicts = [(each, each.copy()) for each in (*map(vars, modules), *buffers)]
        tensors = [each for own in buffers for each in own.values() if type(each) is Tensor]
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in (*tensors, *(modules[0].parameters() if with_weights else ())):
            if tensor.layout == torch.strided:
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        # One copy for each group, since each copy is a kernel launch on a GPU.
        self._tensors = [
            (group, torch.cat([each.data.reshape(-1) for each in group])) for group in groups.values()
        ]
        self.devices = [next(modules[0].parameters()).device]
        self._random_state = RandomState.capture(self.devices)

    def restore(self) -> None:
        self._random_state.restore()
        for current, earlier in self._dicts:
            current.clear()
            current.update(earlier)
        for group, values in self._tensors:
            for tensor, value in zip(group, values.split([each.numel() for each in group]), strict=True):
                # Some cannot be written to, such as an expanded tensor or one from inference mode.
                if not torch.equal(tensor.data.reshape(-1), value):
                    tensor.data.copy_(value.view(tensor.shape))


class SideEffects:
    """Notices the changes of a call that a `Snapshot` does not undo: to weights, gradients or inputs."""

    def __init__(self, module: nn.Module, arguments: object) -> None:
        self._weights = [each for each in module.parameters() if type(each) is nn.Parameter]
        self._arguments = arguments
        self._before = self._state()

    def have_occurred(self) -> bool:
        return self._state() != self._before

    def _state(self) -> list[object]:
        tensors = *self._weights, *tensors_in(self._arguments)
        return [
            len(tree_leaves(self._arguments)),
            [(id(each), tensor_version(each)) for each in tensors if not each.is_inference()],
            [(each.data_ptr(), each.grad is None) for each in self._weights],
        ]
