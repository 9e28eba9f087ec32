"""DINOv2's weights from its makers' own repository, under the names that timm's ViT gives them."""

import re

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

from abreast.models.weights import Tensors

REPOSITORIES = {"vit_small_patch14_dinov2": "facebook/dinov2-small"}

_RENAMED = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


def published_weights(name: str) -> Tensors:
    weights = {}
    for key, tensor in safetensors.torch.load_file(
        hf_hub_download(REPOSITORIES[name], "model.safetensors")
    ).items():
        for pattern, replacement in _RENAMED.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = tensor
    del weights["mask_token"]  # which only pretraining uses
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    return weights
