"""Attention within each sample of a pack, and Ulysses' swap of sequence for heads around it.

Tensors are [tokens, heads, width].
"""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from jori.tasks.training.cpu_attention import attend_in_blocks, blocks_are_faster

# cuDNN's kernel is much the fastest on long samples, but makes a plan for every new length, so mixed packs do without.
_WORTH_A_PLAN = 8192
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# In torch 2.11 the kernel takes fewer key-value heads than query heads without being asked, and has no such option.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

Heads = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def attend(
    lengths: Sequence[int], causal: bool, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    if blocks_are_faster(lengths, query, key):
        return attend_in_blocks(lengths, causal, query, key, value)
    fused = query.is_cuda and query.dtype == torch.bfloat16
    if fused and len(set(lengths)) > 1:
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(
            query.device, non_blocking=True
        )
        longest, window = max(lengths), (-1, 0) if causal else (-1, -1)
        return varlen_attn(query, key, value, bounds, bounds, longest, longest, window_size=window, **_GROUPED)  # type: ignore[return-value]

    if query.is_cuda and not fused:  # the one float32 kernel that never holds all scores shares no heads
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    # Samples of one length, such as an image's tiles, go as a batch.
    runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    pieces = [tensor.split([length * count for length, count in runs]) for tensor in (query, key, value)]
    outputs = []
    for (length, count), *tensors in zip(runs, *pieces, strict=True):
        queries, keys, values = [tensor.unflatten(0, (count, length)).transpose(1, 2) for tensor in tensors]
        with sdpa_kernel(_CUDNN_FIRST if length * count >= _WORTH_A_PLAN else _CUDNN_FIRST[1:], set_priority=True):
            output = functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal, enable_gqa=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class _AllToAll(torch.autograd.Function):
    """Sends the n-th along the first axis to rank n. It is its own transpose."""

    @staticmethod
    def forward(context: Any, sent: torch.Tensor, group: Any) -> torch.Tensor:
        context.group, sent = group, sent.contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradient, context.group), None


def whole_sequence(group: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Heads:
    """From all heads of a slice to some heads of the whole pack."""
    if group is not None:
        ranks, heads, shared = group.size(), query.shape[1], key.shape[1]
        if shared % ranks:
            # Each rank needs the keys of its own queries. Where that does not come out even, each query gets a copy.
            copies = ranks // shared if ranks % shared == 0 and heads % ranks == 0 else heads // shared
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
            query, key, value = (functional.pad(tensor, (0, 0, 0, -heads % ranks)) for tensor in (query, key, value))
        shares = [tensor.unflatten(1, (ranks, -1)).transpose(0, 1) for tensor in (query, key, value)]
        received = _AllToAll.apply(torch.cat(shares, 2), group).flatten(0, 1)
        query, key, value = received.split([share.shape[2] for share in shares], 1)
    return query.contiguous(), key.contiguous(), value.contiguous()


def swap_for_heads(group: Any, heads: torch.Tensor) -> torch.Tensor:
    """Like `whole_sequence`, for one tensor. Heads of zeros are added where the group does not divide them."""
    if group is None:
        return heads
    padded = functional.pad(heads, (0, 0, 0, -heads.shape[1] % group.size()))
    return _AllToAll.apply(padded.unflatten(1, (group.size(), -1)).transpose(0, 1), group).flatten(0, 1)


def all_slices(group: Any, rows: torch.Tensor) -> torch.Tensor:
    """Every rank's rows, in order. The gradient of one's own is the sum of what all ranks find."""
    return _AllToAll.apply(rows.expand(group.size(), *rows.shape), group).flatten(0, 1)


def own_slice(group: Any, heads: int, output: torch.Tensor) -> torch.Tensor:
    """The inverse of `whole_sequence`, without the heads that were only padding."""
    if group is None:
        return output
    return _AllToAll.apply(output.unflatten(0, (group.size(), -1)), group).transpose(0, 1).flatten(1, 2)[:, :heads]
