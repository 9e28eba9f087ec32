"""Attention over an image's few hundred tokens: by our matmul, or under autocast by two of torch's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import matmul
from .jit import MIN_CHANNELS, autocast, call, custom_op

MAX_BF16_TOKENS = 320  # attention weights are saved for the backward pass, and grow as its square
MIN_TOKENS, MAX_TOKENS = 64, 1400  # of our kernel, in which each thread holds one head's weights


def attention(
    batch_scale: float, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Any:
    """Replaces `F.scaled_dot_product_attention`."""
    scale = _plain_scale(query, *args, **options)
    if supports_attention(batch_scale, query, key, value, *args, **options):
        return Attention.apply(query, key, value, scale)
    if scale and key.shape[-2] <= MAX_BF16_TOKENS and autocast(query).dtype == torch.bfloat16:
        return (query * scale @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, *args, **options)


def supports_attention(
    batch_scale: float, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> bool:
    return (
        matmul.suits_tensors(query, key, value)
        and all(map(_has_contiguous_features, (query, key, value)))
        and value.shape == key.shape == (*query.shape[:2], key.shape[2], query.shape[3])
        and all(MIN_TOKENS <= each.shape[2] <= MAX_TOKENS for each in (query, key))
        and query.shape[3] >= MIN_CHANNELS
        and 2 * batch_scale * query.numel() * key.shape[2] > matmul.MIN_MULTIPLICATIONS
        and _plain_scale(query, *args, **options) > 0
    )


def between_int8_layers(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]] | None:
    """Returns a function that multiplies in bf16 and its arguments, or None if the call does not suit it."""
    tensors = query, key, value
    if (
        supports_attention(math.inf, *tensors, *args, **options)  # at any size, as batches must not matter
        and query.dtype == torch.float32
        and query.shape[3] % MIN_CHANNELS == 0
        and not any(each.requires_grad for each in tensors)
    ):
        return functools.partial(_attention_bf16, scale=_plain_scale(query, *args, **options)), tensors
    return None


def _plain_scale(
    query: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **options: Any,
) -> float:
    """Returns the factor of the scores, or 0 if the call asks for more than plain attention."""
    if attn_mask is not None or dropout_p or is_causal or any(options.values()):
        return 0.0
    return max(1, query.size(-1)) ** -0.5 if scale is None else scale


def _has_contiguous_features(heads: Tensor) -> bool:
    """`empty_like` keeps them so, unless another dimension also has a stride of 1."""
    return [stride == 1 for stride in heads.stride()] == [False, False, False, True]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale = scale
        return _attention(query, key, value, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *_attention_backward(grad, query, key, value, ctx.scale), None
        weights, grad_weights = (query * ctx.scale @ key.mT).softmax(-1), grad @ value.mT
        grad_scores = (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * weights * ctx.scale
        return grad_scores @ key, grad_scores.mT @ query, weights.mT @ grad, None


def _call(source: str, function: str, scale: float, *tensors: Tensor) -> None:
    heads = [[each.data_ptr(), *each.shape[1:], *each.stride()[:3]] for each in tensors]  # the C++ `Heads`
    query = tensors[0]
    arguments = query.new_tensor(scale), query.new_tensor(heads, dtype=torch.int64)
    call(source, function, 0, *arguments, math.prod(query.shape[:2]))


def _empty_output(query: Tensor, *_: object) -> Tensor:
    """It has the layout of torch's own output, which a later `view` or dropout mask may depend on."""
    return torch.empty_like(query)


@custom_op(_empty_output)
def _attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    output = _empty_output(query)
    _call("attention", "attend", scale, query, key, value, output)
    return output


@custom_op(_empty_output)
def _attention_bf16(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    output = _empty_output(query)
    _call("attention_bf16", "attend", scale, query, key, value, output)
    return output


def _empty_gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> list[Tensor]:
    return [torch.empty_like(each) for each in (query, key, value)]


@custom_op(_empty_gradients)
def _attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float
) -> list[Tensor]:
    gradients = _empty_gradients(grad, query, key, value)
    grad = grad if grad.stride(3) == 1 else grad.contiguous()
    _call("attention", "attend_backward", scale, query, key, value, grad, *gradients)
    return gradients
