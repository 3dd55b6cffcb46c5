"""What makes a transformers model faster on a CPU, for inference."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from jori.infra.memory import keep_freed_memory
from jori.infra.models.cpu import product

_ATTENTION = "jori_per_head"


def speed_up(model: Any) -> None:
    keep_freed_memory()
    if model.dtype == torch.float32:
        for module in model.modules():
            if type(module) is nn.Linear:
                module.forward = functools.partial(product, right=module.weight, bias=module.bias)  # type: ignore[method-assign]
    elif model.config.model_type in ("idefics3", "smolvlm"):
        transformers.AttentionInterface.register(_ATTENTION, _attend_per_head)
        transformers.AttentionMaskInterface.register(_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
        model.config.vision_config._attn_implementation = _ATTENTION
        if model.config.vision_config.hidden_act == "gelu_pytorch_tanh":
            for layer in model.model.vision_model.encoder.layers:
                layer.mlp.forward = functools.partial(_mlp_with_fused_gelu, layer.mlp)


def _mlp_with_fused_gelu(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.fc2(torch.ops.mkldnn._linear_pointwise(hidden, mlp.fc1.weight, mlp.fc1.bias, "gelu", [], "tanh"))


def _attend_per_head(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """For a tile, twice as fast as torch's fused kernel in bfloat16, since a head's scores fit the cache."""
    attended = torch.empty_like(query)
    for tile, queries in enumerate(query * scaling):
        hidden = None if mask is None or mask[tile].all() else ~mask[tile, 0]
        for head, own in enumerate(queries):
            scores = own @ key[tile, head].T
            if hidden is not None:
                scores.masked_fill_(hidden, -torch.inf)
            attended[tile, head] = scores.softmax(-1) @ value[tile, head]
    return attended.transpose(1, 2), None
