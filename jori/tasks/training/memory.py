"""Chooses the precision, and how much each layer recomputes, from an estimate of the memory that each way takes."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from jori.infra.models import cpu
from jori.schemas.train import TrainSettings
from jori.tasks.training.families import text_widths
from jori.tasks.training.loss import logits_at_once
from jori.tasks.training.mesh import Mesh, Slice

if TYPE_CHECKING:
    from jori.tasks.training.learner import Learner

_WITH_GRADIENTS = 1.3  # what a layer needs in its backward pass, as a multiple of all its activations
_USABLE = {"cuda": 0.92, "cpu": 0.7}
_MOST_FOR_WEIGHTS = 0.5  # of the memory; activations need the rest
_MOST_FOR_WEIGHTS_ON_A_CPU = 0.7  # where stochastic rounding is slow


class Stack(NamedTuple):
    """Layers of one size, and the bytes that each keeps for the backward pass in each way."""

    layers: Sequence[nn.Module]
    full: int
    lean: int
    none: int


class Widths(NamedTuple):
    """Of a layer's activations, in values per token."""

    hidden: int
    queries: int
    keys: int
    inner: int  # of the feed-forward part
    is_gated: bool  # it has RMSNorm and SwiGLU, and not LayerNorm and GELU


def stack(layers: Iterable[nn.Module], token_bytes: int, widths: Widths, copied: bool, compiled: bool) -> Stack:
    """`copied` is whether the attention's output is kept twice, as when it is joined from pieces.

    The factors count the tensors that autograd saves. An eager RMSNorm keeps its input in float32, and its result.
    """
    hidden, queries, keys, inner, is_gated = widths
    if not is_gated:
        kept = 4 * hidden + 2 * (queries + keys) + 2 * inner
    elif compiled:
        kept = 4 * hidden + 3 * (queries + keys) + 3 * inner
    else:
        kept = 8 * hidden + 5 * (queries + keys) + 4 * inner
    sizes = hidden, hidden + queries * (1 + copied), kept + queries * copied
    return Stack(list(layers), *(token_bytes * size for size in sizes))


def room(mesh: Mesh) -> int:
    """Bytes that a rank may use. The least of all ranks', since those of a group must recompute alike."""
    if mesh.device.type == "cuda":
        available = torch.cuda.mem_get_info(mesh.device)[0] + torch.cuda.memory_reserved(mesh.device)
    else:
        available = cpu.memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    least = torch.tensor(int(available * _USABLE[mesh.device.type]), device=mesh.device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return int(least)


def choose_precision(settings: TrainSettings, mesh: Mesh, trained: int, tuned_for_cpu: bool = False) -> str:
    """By the card's size and not by what is free, so that a resumed run chooses the same."""
    if settings.precision != "auto":
        return settings.precision
    if tuned_for_cpu and cpu.has_bfloat16():
        return "mixed" if 16 * trained <= _MOST_FOR_WEIGHTS_ON_A_CPU * cpu.memory().total else "bfloat16"
    if mesh.device.type == "cpu" or not torch.cuda.is_bf16_supported(including_emulation=False):
        return "float32"
    size = torch.cuda.get_device_properties(mesh.device).total_memory
    return "mixed" if 16 * trained / mesh.size <= _MOST_FOR_WEIGHTS * size else "bfloat16"


def peak_bytes(stacks: Sequence[Stack], head_bytes: int) -> int:
    """`stacks` are in the order of the forward pass. A layer's backward pass runs once the later ones are freed."""
    kept = peak = 0
    for tower in stacks:
        for layer in tower.layers:
            peak = max(peak, kept + int(_WITH_GRADIENTS * tower.none))
            kept += getattr(tower, str(layer.recompute))
    return max(peak, kept + head_bytes)


def plan_recomputing(stacks: Sequence[Stack], budget: int, head_bytes: int, setting: str) -> int:
    """Sets each layer's `recompute`, and returns the most bytes that the pack then needs.

    Keeping the attention's output saves the most time per byte, so every layer gets that before any keeps all.
    """
    last_first: list[Any] = [layer for tower in stacks for layer in tower.layers][::-1]
    for layer in last_first:
        layer.recompute = "none" if setting == "auto" else setting
    if setting == "auto" and peak_bytes(stacks, head_bytes) > budget:
        for layer in last_first:
            layer.recompute = "full"
        for way, lesser in (("lean", "full"), ("none", "lean")):
            for layer in [layer for layer in last_first if layer.recompute == lesser]:
                layer.recompute = way
                if peak_bytes(stacks, head_bytes) > budget:
                    layer.recompute = lesser
    return peak_bytes(stacks, head_bytes)


def plan_pack(learner: "Learner", part: Slice) -> int:
    """Like `plan_recomputing`. The ranks of a sequence group must recompute alike, so it uses what all know."""
    family, size, tokens = learner.family, learner.dtype.itemsize, len(part.tokens)
    text, vision, patches = family.text.config, family.config, part.most_image_tokens * family.patches_a_token
    queries, inner = text_widths(text)
    keys = queries * text.num_key_value_heads // text.num_attention_heads
    text_layer = Widths(text.hidden_size, queries, keys, inner, is_gated=True)
    width, block = vision.hidden_size, family.blocks[0]
    vision_layer = Widths(width, width, width, vision.intermediate_size, is_gated=hasattr(block.mlp, "gate_proj"))
    # A GPU's kernels for half precision take a whole pack at once.
    is_joined = learner.mesh.device.type == "cpu" or learner.dtype == torch.float32
    is_copied = learner.mesh.sequence > 1 or (is_joined and len(part.lengths) > 1)
    trained_patches = patches * next(block.parameters()).requires_grad
    stacks = [
        stack(family.blocks, size * trained_patches, vision_layer, is_joined, learner.compiling),
        stack(family.text.layers, size * tokens, text_layer, is_copied, learner.compiling),
    ]
    # The pixels are always kept, and each projector's input and output. A trained layer keeps most inputs anyway.
    pixels = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    inputs = width * (1 if trained_patches else len(family.projectors))
    outputs = text.hidden_size * len(family.projectors)
    fixed_bytes = size * ((pixels + inputs) * patches + outputs * part.most_image_tokens)
    # The head's gradient is added up in float32, and a chunk of logits is held in both precisions, with its gradient.
    head = learner.model.lm_head.weight
    logits = min(logits_at_once(learner.mesh.device), part.most_learned * len(head))
    head_bytes = (4 + size) * head.numel() * head.requires_grad + 12 * logits
    return fixed_bytes + plan_recomputing(stacks, learner.room - fixed_bytes, head_bytes, learner.settings.recompute)
