"""Attention over a few hundred patches as two matmuls, where torch's tiled kernel is slow in bf16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.kernels.tensors import autocast

MOST_TOKENS = 320  # the weights are kept for the backward pass, and they grow with the square of this


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """`F.scaled_dot_product_attention`."""
    is_plain = attn_mask is None and not (dropout_p or is_causal or any(others.values()))
    if is_plain and key.shape[-2] <= MOST_TOKENS and autocast(query).dtype == torch.bfloat16:
        scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
        return (scaled @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **others
    )
