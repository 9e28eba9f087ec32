"""Learns from a model's plain forward pass what must stay as it is when its activations go channels-last."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels.matmul import supports_linear
from ..kernels.torch_internals import tensor_version, tree_flatten, tree_unflatten
from ..models.nested import tensors_in

CONVOLUTIONS = frozenset((F.conv2d, F.conv_transpose2d))
# These draw a number for each element in the order of its address, so their result depends on the layout.
RANDOM_FUNCTIONS = frozenset(
    [
        *(getattr(F, name) for name in ("dropout", "alpha_dropout", "rrelu", "rrelu_", "gumbel_softmax")),
        *(
            getattr(torch, name)
            for name in ("dropout", "dropout_", "alpha_dropout", "rrelu", "native_dropout")
        ),
        *(
            getattr(torch, name)
            for name in ("rand_like", "randn_like", "randint_like", "bernoulli", "normal")
        ),
        torch.poisson,
        Tensor.bernoulli,
        *(
            getattr(Tensor, f"{name}_")
            for name in [
                "bernoulli",
                "cauchy",
                "exponential",
                "geometric",
                "log_normal",
                "normal",
                "random",
                "uniform",
            ]
        ),
    ]
)
_IN_PLACE = frozenset(function for function in RANDOM_FUNCTIONS if function.__name__.endswith("_"))
# These return a view in one layout, and a copy in another.
_RESHAPES = frozenset(
    (
        Tensor.contiguous,
        Tensor.view,
        Tensor.view_as,
        Tensor.reshape,
        Tensor.reshape_as,
        Tensor.flatten,
        torch.reshape,
        torch.flatten,
    )
)
_RAW_ACCESSES = frozenset((Tensor.as_strided, torch.as_strided, Tensor.data_ptr))
DEPENDENT_OUTPUTS = "the model returns a feature map from which it computes another output"

Order = tuple[int, ...]  # a tensor's dimensions, from the largest stride to the smallest


class PlainLayouts:
    """The layouts that the plain model gives its outputs, and the inputs of its random functions."""

    def __init__(self) -> None:
        self.convolutions = 0
        self.has_large_linear = False  # that our matmul would compute
        self.is_channels_last = True  # already, after every convolution
        self.obstacle = ""  # why channels-last could change the result
        # A script may ask for the gradient of one output by another, which a copy of that would not get.
        self.has_dependent_outputs = False
        self._orders: dict[tuple[str, tuple[int, ...]], Order] = {}  # by use, and shape without the batch

    def record(self, use: str, tensor: Tensor) -> None:
        if _has_layout(tensor):
            order = tuple(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim]))
            order = tuple(range(tensor.ndim)) if tensor.is_contiguous() else order
            if self._orders.setdefault((use, tuple(tensor.shape[1:])), order) != order and use == "random":
                self.obstacle = "it would change the model's dropout masks"

    def restore(self, use: str, tensor: Tensor) -> Tensor:
        """Returns the tensor in the layout that it has in the plain script."""
        if not _has_layout(tensor):
            return tensor
        shape = tuple(tensor.shape[1:])
        order = self._orders.get((use, shape)) or self._nearest_order(use, shape)
        if tensor.permute(order).is_contiguous():
            return tensor
        return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])

    def _nearest_order(self, use: str, shape: tuple[int, ...]) -> Order:
        """An image of another size still has its channels in the same dimension."""
        best, most = tuple(range(len(shape) + 1)), -1
        for (its_use, its_shape), order in self._orders.items():
            if its_use == use and len(its_shape) == len(shape):
                matches = sum(a == b for a, b in zip(shape, its_shape, strict=True))
                best, most = (order, matches) if matches > most else (best, most)
        return best

    def restore_outputs(self, outputs: Any) -> Any:
        leaves, structure = tree_flatten(outputs)
        restored = [self.restore("output", leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        is_same = all(new is old for new, old in zip(restored, leaves, strict=True))
        return outputs if is_same else tree_unflatten(restored, structure)

    def draw(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls one of `RANDOM_FUNCTIONS` so that each element gets the plain script's number."""
        if not (args and isinstance(args[0], Tensor)):
            return function(*args, **kwargs)
        tensor = self.restore("random", args[0])
        is_in_place = kwargs.get("inplace") or function in _IN_PLACE
        result = function(tensor, *args[1:], **kwargs)
        return args[0].copy_(result) if is_in_place and tensor is not args[0] else result


def _has_layout(tensor: Tensor) -> bool:
    return (
        tensor.ndim > 2 and type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    )


def _is_feature_map(value: object) -> bool:
    """Whether its channels-last layout differs from its contiguous one."""
    return type(value) is Tensor and value.ndim == 4 and 1 < value.shape[1] < value.shape[1:].numel()


class Observer(TorchFunctionMode):
    """Fills in `PlainLayouts` during one forward pass, which it leaves as it is."""

    def __init__(self, layouts: PlainLayouts) -> None:
        super().__init__()
        self._layouts = layouts
        self._reshaped: list[tuple[Tensor, int]] = []  # each with its version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and args and type(args[0]) is Tensor:
            try:
                self._record(func, args[0], result)
                if func is F.linear and supports_linear(*args, **kwargs or {}):
                    self._layouts.has_large_linear = True
            except RuntimeError:  # as inside vmap
                self._layouts.obstacle = "the model has tensors whose layout cannot be read"
        return result

    def _record(self, func: Any, first: Tensor, result: Any) -> None:
        layouts = self._layouts
        if func in CONVOLUTIONS and result.ndim == 4:
            layouts.convolutions += 1
            layouts.is_channels_last &= result.is_contiguous(memory_format=torch.channels_last)
        elif func in RANDOM_FUNCTIONS:
            layouts.record("random", first)
        elif func in _RESHAPES and layouts.convolutions and result is not first and not result.is_inference():
            if _is_feature_map(first) or (_has_layout(first) and not first.is_contiguous()):
                self._reshaped.append((result, tensor_version(result)))
        elif func in _RAW_ACCESSES and layouts.convolutions and _is_feature_map(first):
            layouts.obstacle = f"the model reads memory directly, with {func.__name__}"

    def finish(self, outputs: Any) -> None:
        layouts = self._layouts
        tensors = tensors_in(outputs)
        for tensor in tensors:
            layouts.record("output", tensor)
        if any(tensor_version(tensor) != version for tensor, version in self._reshaped):
            layouts.obstacle = "the model changes a reshaped tensor in place"
        if name := _foreign_function(tensors):
            layouts.obstacle = f"the model's own autograd function {name} may rely on the layout"
        # A loss is computed from the other outputs too, but nobody differentiates it by those.
        nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn and tensor.numel() > 1]
        sources = _graph(parent for node in nodes for parent, _ in node.next_functions)
        if any(_has_layout(tensor) and tensor.grad_fn in sources for tensor in tensors):
            layouts.has_dependent_outputs = True
            layouts.obstacle = DEPENDENT_OUTPUTS


def _graph(roots: Iterable[Any]) -> set[Any]:
    """Returns these nodes of autograd's graph, and all that the backward pass reaches from them."""
    pending, seen = list(roots), set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return seen


def _foreign_function(outputs: list[Tensor]) -> str:
    """Names a custom function in the graph of the outputs. It may hand bare pointers to C++ or CUDA code."""
    for node in _graph(output.grad_fn for output in outputs):
        function = getattr(node, "_forward_cls", None)
        if function and function.__module__.partition(".")[0] not in ("torch", "timm", "abreast"):
            return str(function.__name__)
    return ""
