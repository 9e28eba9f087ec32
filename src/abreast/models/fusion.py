"""Moves residual additions and ReLUs into the int8 layers before them, which saves passes over memory."""

import collections

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.kernels.int8 import Int8Call
from abreast.models.nested import Ref, refs_in
from abreast.models.recording import Call, Recording

_RELUS = F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_
_ADDITIONS = torch.add, Tensor.add, Tensor.add_


def fuse(recording: Recording) -> Recording:
    """Returns a recording that gives the same bits. Only neighbouring calls are merged, so none moves."""
    uses = collections.Counter(index for each in recording.operands() for index in refs_in(each))
    private: set[Ref] = set()  # results of int8 layers that only one call reads, so that no view shares them

    def merge(first: Call, second: Call) -> Call | None:
        layer, operands = first.function, [each for each in second.args if isinstance(each, Ref)]
        if not isinstance(layer, Int8Call) or layer.has_relu:
            return None
        if (y := first.results[0]) not in private or y not in operands:
            return None
        if second.function in _RELUS:
            return first._replace(function=layer.with_relu(), results=second.results)
        if second.function not in _ADDITIONS or second.kwargs or len(first.args) > 1 or len({*operands}) != 2:
            return None
        (residual,) = {*operands} - {y}
        changes_shared_tensor = second.function is Tensor.add_ and operands[0] not in private
        if changes_shared_tensor or recording.layouts[residual] != recording.layouts[y]:
            return None
        return first._replace(args=(*first.args, residual), results=second.results)

    calls: list[Call] = []
    for call in recording.calls:
        if calls and (merged := merge(calls[-1], call)):
            calls[-1] = merged
        else:
            calls.append(call)
        if isinstance(calls[-1].function, Int8Call) and uses[calls[-1].results[0].index] == 1:
            private.add(calls[-1].results[0])
    return Recording(calls, recording.output, recording.layouts)
