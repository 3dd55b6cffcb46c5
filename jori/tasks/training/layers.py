"""A transformer layer as two halves around its attention, on transformers' own modules and weights.

The halves can be compiled, and worked out again in the backward pass; the attention between them can be shared out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jori.tasks.training.attention import Heads, all_slices, attend, own_slice, whole_sequence
from jori.tasks.training.experts import Output, feed_forward

Rotation = tuple[Tensor, Tensor]


class Halves(NamedTuple):
    before: Callable[..., tuple[Tensor, ...]]  # takes the layer, its input and the rotation; gives Heads and any gate
    after: Callable[..., Any]  # takes the layer, its input, the attention's output and that gate

    def compiled(self) -> "Halves":
        torch._dynamo.config.recompile_limit = 64  # with and without gradients, views and sizes of one all multiply
        return Halves(torch.compile(self.before, dynamic=True), torch.compile(self.after, dynamic=True))


def _rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (table.reshape(len(heads), 1, -1) for table in rotation)
    if (width := cos.shape[-1]) < heads.shape[-1]:  # Qwen3.5 rotates only the start of a head
        return torch.cat((_rotated(heads[..., :width], rotation), heads[..., width:]), -1)
    first, second = heads.chunk(2, -1)
    return (heads * cos + torch.cat((-second, first), -1) * sin).to(heads.dtype)


def _text_before(layer: Any, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
    attention, normed = layer.self_attn, layer.input_layernorm(hidden)
    query, key, value = (
        projection(normed).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    gate = []
    if attention.q_proj.out_features > attention.o_proj.in_features:  # in Qwen3.5 each query is followed by its gate
        query, *gate = query.unflatten(1, (-1, 2)).unbind(2)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    return _rotated(query, rotation), _rotated(key, rotation), value, *gate


def _text_after(layer: Any, hidden: Tensor, attended: Tensor, gate: Tensor | None = None) -> Output:
    attended = attended if gate is None else attended * gate.sigmoid()
    return feed_forward(layer, hidden + layer.self_attn.o_proj(attended.flatten(1)))


def _qwen_vision_before(layer: Any, hidden: Tensor, rotation: Rotation) -> Heads:
    query, key, value = layer.attn.qkv(layer.norm1(hidden)).unflatten(-1, (3, layer.attn.num_heads, -1)).unbind(1)
    return _rotated(query, rotation), _rotated(key, rotation), value


def _qwen_vision_after(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.attn.proj(attended.flatten(1))
    return hidden + layer.mlp(layer.norm2(hidden))


def _siglip_before(layer: Any, hidden: Tensor, _: None) -> Heads:
    attention, normed = layer.self_attn, layer.layer_norm1(hidden)
    query, key, value = (
        projection(normed).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    return query, key, value


def _siglip_after(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    hidden = hidden + layer.self_attn.out_proj(attended.flatten(1))
    return hidden + layer.mlp(layer.layer_norm2(hidden))


TEXT = Halves(_text_before, _text_after)
QWEN_VISION = Halves(_qwen_vision_before, _qwen_vision_after)
SIGLIP = Halves(_siglip_before, _siglip_after)


def run_layer(
    halves: Halves,
    layer: Any,
    hidden: Tensor,
    rotation: Rotation | None,
    lengths: list[int],
    causal: bool = False,
    group: Any = None,
) -> Any:
    """`layer.recompute` is none; lean, which keeps only the layer's input and the attention's output; or full."""
    if group is None and getattr(layer, "split_over", None):
        return _run_split(halves, layer, hidden, rotation, lengths)
    before, after = partial(halves.before, layer), partial(halves.after, layer)

    def whole(hidden: Tensor) -> Output:
        query, key, value, *gate = before(hidden, rotation)
        attended = attend(lengths, causal, *whole_sequence(group, query, key, value))
        return after(hidden, own_slice(group, query.shape[1], attended), *gate)

    if layer.recompute == "none" or not torch.is_grad_enabled():
        return whole(hidden)
    again = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    if layer.recompute == "full":
        return again(whole, hidden)
    query, key, value, *gate = again(before, hidden, rotation)
    heads = whole_sequence(group, query, key, value)
    with _Remade(heads, lambda: whole_sequence(group, *before(hidden, rotation)[:3])):
        attended = attend(lengths, causal, *heads)
    return again(after, hidden, own_slice(group, query.shape[1], attended), *gate)


def _run_split(halves: Halves, layer: Any, hidden: Tensor, rotation: Rotation | None, lengths: list[int]) -> Tensor:
    """A vision layer whose whole input every rank of the group `layer.split_over` has. Each computes one slice."""
    group, count = layer.split_over, len(hidden)
    padding = -count % group.size()

    def own(rows: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(rows.reshape(count, -1), (0, 0, 0, padding))
        return padded.chunk(group.size())[group.rank()].clone()  # a view would keep the whole for the backward pass

    rotation = None if rotation is None else (own(rotation[0]), own(rotation[1]))
    output = run_layer(halves, layer, own(hidden), rotation, lengths + [padding] * (padding > 0), group=group)
    return all_slices(group, output)[:count].clone()  # FSDP does not take a view for a layer's output


class _Remade(torch.autograd.graph.saved_tensors_hooks):
    """Within it, autograd keeps no view of these contiguous tensors, but has them made again when it needs one."""

    def __init__(self, tensors: Heads, make: Callable[[], Heads]) -> None:
        spans = [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        made: list[Tensor] = []
        waiting = 0

        def pack(view: Tensor) -> Any:
            nonlocal waiting
            for place, span in enumerate(spans):
                if view.data_ptr() in span:
                    waiting += 1
                    return place, view.shape, view.stride(), (view.data_ptr() - span.start) // view.element_size()
            return view.detach()

        def unpack(packed: Any) -> Tensor:
            nonlocal waiting
            if isinstance(packed, Tensor):
                return packed
            place, shape, stride, offset = packed
            if not made:
                with torch.no_grad():
                    made.extend(make())
            view = made[place].as_strided(shape, stride, int(made[place].storage_offset()) + offset)
            if not (waiting := waiting - 1):
                made.clear()
            return view

        super().__init__(pack, unpack)
