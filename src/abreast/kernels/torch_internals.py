"""The private APIs of torch, torchvision and timm that abreast uses, under public names.

Any release may move these, so no other module names them. tests/test_torch_internals.py enforces that, and
checks that each one still exists. A profiled script's Python imports this too, and may have torch 2.4.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

# One kernel launch for a whole list of tensors.
foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sqrt = torch._foreach_sqrt
foreach_sqrt_ = torch._foreach_sqrt_
foreach_sub = torch._foreach_sub
foreach_sub_ = torch._foreach_sub_

# Nested tuples, lists and dicts.
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten

RecordFunction = torch._C._profiler._RecordFunctionFast  # `record_function`, without going through Python

BatchNormBase = _BatchNorm  # the base class of every batch norm layer
LoaderIterator = _BaseDataLoaderIter  # and of what `iter` returns for a DataLoader

# The attributes in which an `nn.Module` keeps its hooks, its tensors, and all that is registered with it.
MODULE_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MODULE_TENSOR_ATTRIBUTES = ("_parameters", "_buffers")
MODULE_REGISTRY_ATTRIBUTES = (*MODULE_TENSOR_ATTRIBUTES, "_non_persistent_buffers_set", "_modules")
# The child in which the wrapper that `torch.compile` returns keeps the original module.
UNCOMPILED_MODULE = "_orig_mod"


def registered_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this lists a child again for each name that it is registered under."""
    return module._modules


def registered_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def is_compiled_module(module: nn.Module) -> bool:
    """Returns whether it is the result of `torch.compile`, or its `compile` method has been called."""
    return UNCOMPILED_MODULE in module._modules or module._compiled_call_impl is not None


def sharing_state(module: nn.Module) -> nn.Module:
    """Returns a module with the same tensors and children, which can be given further children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    return twin


def tensor_version(tensor: Tensor) -> int:
    """Returns a counter that goes up with every in-place change to the tensor or to a view of it."""
    return tensor._version


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]] | None:
    """Returns the live dict that `Tensor.register_hook` adds to, or None if it was never called."""
    return tensor._backward_hooks


def backward_retains_graph() -> bool:
    """Returns whether the backward pass that is running was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def is_intercepted() -> bool:
    """Returns whether operators are being traced, transformed as by vmap, or counted by a dispatch mode."""
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


def default_store() -> "torch.distributed.Store":
    return torch.distributed.distributed_c10d._get_default_store()


def raise_only_in_next(iterator: Any) -> None:
    """Keeps the death of this DataLoader iterator's workers from raising at whatever line is running."""
    signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
    iterator._worker_pids_set = False


def stop_recording_operators() -> None:
    """Hides this thread's operators from torch's profiler."""
    torch._C._autograd._enable_record_function(False)


def cuda_sleep(cycles: int) -> None:
    """Queues a kernel that keeps the current stream busy."""
    torch.cuda._sleep(cycles)


def inductor_freezing() -> AbstractContextManager[None]:
    """Returns a context in which the compiler treats weights as constants."""
    from torch._inductor import config  # importing it takes a second

    patch: AbstractContextManager[None] = config.patch(freezing=True)
    return patch


def guarding_hooks() -> AbstractContextManager[None]:
    """Returns a context for compiling code that must not run once its modules get other hooks."""
    from torch._dynamo import config

    patch: AbstractContextManager[None] = config.patch(skip_nnmodule_hook_guards=False)
    return patch


def setup_roi_scales(*args: Any) -> Any:
    """Returns each feature map's scale and the mapper of boxes to maps, as in `MultiScaleRoIAlign`."""
    from torchvision.ops.poolers import _setup_scales

    return _setup_scales(*args)


def save_timm_config(*args: Any) -> None:
    """Writes the config.json of a timm model's folder."""
    from timm.models._hub import save_config_for_hf

    save_config_for_hf(*args)
