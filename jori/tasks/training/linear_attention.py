"""Qwen3.5's linear-attention layers on a pack: Gated DeltaNet (https://arxiv.org/abs/2412.06464).

Both the short convolution and the recurrent state start from zero at each sample. Neither mixes key heads, so a
sequence group swaps sequence for key heads around them, as it does around attention.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from jori.infra.signals import print_if_possible
from jori.tasks.training.attention import own_slice, swap_for_heads
from jori.tasks.training.experts import Output, feed_forward

_CHUNK = 64


class Operands(NamedTuple):
    """Of the delta rule. The value heads of a key head are neighbours."""

    query: Tensor  # [tokens, key heads, width], not yet normalised
    key: Tensor
    value: Tensor  # [tokens, value heads, width]
    log_decay: Tensor  # [tokens, value heads], in float32
    rate: Tensor  # [tokens, value heads]


def is_linear(layer: Any) -> bool:
    return hasattr(layer, "linear_attn")


def _by_key_head(mixer: Any, channels: Tensor) -> Tensor:
    """From [..., queries + keys + values] to [..., key heads, one head's share of each]."""
    parts = channels.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    return torch.cat([part.unflatten(-1, (mixer.num_k_heads, -1)) for part in parts], -1)


def project(layer: Any, hidden: Tensor) -> Tensor:
    """[tokens, key heads, the channels to convolve and then the inputs of the decay and the rate]."""
    mixer, normed = layer.linear_attn, layer.input_layernorm(hidden)
    gates = [
        projection(normed).unflatten(-1, (mixer.num_k_heads, -1)) for projection in (mixer.in_proj_a, mixer.in_proj_b)
    ]
    return torch.cat([_by_key_head(mixer, mixer.in_proj_qkv(normed)), *gates], -1)


def convolve(layer: Any, projected: Tensor, places: Tensor, rank: int = 0, ranks: int = 1) -> Operands:
    """For this rank's key heads. `places` counts each token from the start of its sample."""
    mixer, heads = layer.linear_attn, projected.shape[1]
    group = mixer.num_v_heads // mixer.num_k_heads

    def own(weight: Tensor) -> Tensor:
        return functional.pad(weight.float(), (0, 0, 0, heads * ranks - mixer.num_k_heads)).narrow(
            -2, rank * heads, heads
        )

    channels, decay, rate = projected.split([projected.shape[2] - 2 * group, group, group], -1)
    taps = own(_by_key_head(mixer, mixer.conv1d.weight[:, 0].T))
    earlier = functional.pad(channels, (0, 0, 0, 0, len(taps) - 1, 0))
    mixed = channels * taps[-1]
    for back in range(1, len(taps)):
        shifted = earlier.narrow(0, len(taps) - 1 - back, channels.shape[0])
        mixed = mixed + torch.where(places[:, None, None] >= back, shifted, 0) * taps[-1 - back]
    widths = [mixer.head_k_dim, mixer.head_k_dim, group * mixer.head_v_dim]
    query, key, value = functional.silu(mixed).to(projected.dtype).split(widths, -1)
    scale, bias = own(mixer.A_log.view(-1, group)).exp(), own(mixer.dt_bias.view(-1, group))
    log_decay = -scale * functional.softplus(decay.float() + bias)
    return Operands(
        query, key, value.unflatten(2, (group, -1)).flatten(1, 2), log_decay.flatten(1), rate.sigmoid().flatten(1)
    )


def finish(layer: Any, hidden: Tensor, read: Tensor) -> Output:
    """`read` is the delta rule's output."""
    mixer = layer.linear_attn
    gate = mixer.in_proj_z(layer.input_layernorm(hidden)).view_as(read)
    return feed_forward(layer, hidden + mixer.out_proj(mixer.norm(read, gate).flatten(1)))


class Parts(NamedTuple):
    project: Callable[..., Tensor] = project
    convolve: Callable[..., Operands] = convolve
    finish: Callable[..., Output] = finish

    def compiled(self) -> "Parts":
        compiled: list[Any] = [torch.compile(part, dynamic=True) for part in self]
        return Parts(*compiled)


def run_layer(parts: Parts, layer: Any, hidden: Tensor, _: Any, lengths: list[int], group: Any = None) -> Output:
    """The delta rule takes linear time, so `lean` keeps no more than `full`."""
    mixer, share = layer.linear_attn, (0, 1) if group is None else (group.rank(), group.size())
    places = torch.from_numpy(_places(lengths)).to(hidden.device, non_blocking=True)

    def whole(hidden: Tensor) -> Output:
        projected = swap_for_heads(group, parts.project(layer, hidden))
        read = delta_rule(parts.convolve(layer, projected, places, *share), lengths)
        return parts.finish(layer, hidden, own_slice(group, mixer.num_v_heads, read))

    if layer.recompute == "none" or not torch.is_grad_enabled():
        return whole(hidden)
    return checkpoint(whole, hidden, use_reentrant=False, preserve_rng_state=False)


def _places(lengths: Sequence[int]) -> np.ndarray:
    return np.concatenate([np.arange(length) for length in lengths])


@functools.cache
def fused_kernel() -> Callable[..., tuple[Tensor, Any]] | None:
    """That of flash-linear-attention, if it is installed."""
    if not find_spec("fla"):
        return None
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # type: ignore[import-not-found, unused-ignore]

    return chunk_gated_delta_rule


def delta_rule(operands: Operands, lengths: Sequence[int]) -> Tensor:
    """[tokens, value heads, width]."""
    if operands.value.is_cuda and operands.value.dtype == torch.bfloat16:
        if kernel := fused_kernel():
            return _fused(kernel, operands, lengths)
        _advise_once()
    return chunked(operands, lengths)[0]


@functools.cache
def _advise_once() -> None:
    if torch.distributed.get_rank() == 0:
        print_if_possible(
            "Linear attention runs without its fused kernel. For that, pip install flash-linear-attention."
        )


def _fused(kernel: Callable[..., tuple[Tensor, Any]], operands: Operands, lengths: Sequence[int]) -> Tensor:
    query, key, value, log_decay, rate = (operand[None] for operand in _per_value_head(operands))
    bounds = torch.tensor([0, *itertools.accumulate(lengths)]).to(value.device, non_blocking=True)
    return kernel(query, key, value, g=log_decay, beta=rate, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)[0][0]


def _per_value_head(operands: Operands) -> Operands:
    copies = operands.value.shape[1] // operands.key.shape[1]
    query, key = (heads.repeat_interleave(copies, 1) for heads in operands[:2])
    return operands._replace(query=query, key=key)


def _normalised(operands: Operands) -> Operands:
    query, key = (heads.float() for heads in operands[:2])
    query, key = (heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for heads in (query, key))
    return _per_value_head(Operands(query * query.shape[-1] ** -0.5, key, *(rest.float() for rest in operands[2:])))


def chunked(operands: Operands, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The output, and the last sample's final state as [value heads, key width, value width].

    Each sample is padded to whole chunks with tokens that change no state. All chunks are solved at once, as in
    https://arxiv.org/abs/2406.06484, and only the state is passed from one to the next.
    """
    firsts = np.cumsum([0, *(-(-length // _CHUNK) for length in lengths)])
    rows = torch.from_numpy((firsts[:-1] * _CHUNK).repeat(lengths) + _places(lengths))
    rows = rows.to(operands.value.device, non_blocking=True)

    def in_chunks(operand: Tensor) -> Tensor:
        """[chunks, heads, tokens, width]."""
        operand = torch.atleast_3d(operand)
        padded = operand.new_zeros(int(firsts[-1]) * _CHUNK, *operand.shape[1:]).index_copy(0, rows, operand)
        return padded.unflatten(0, (-1, _CHUNK)).transpose(1, 2)

    query, key, value, log_decay, rate = map(in_chunks, _normalised(operands))
    # The decay from token j to token i. Summed directly, since a difference of two long sums would lose digits.
    between = log_decay.expand(-1, -1, -1, _CHUNK).tril(-1).cumsum(2).exp().tril()
    from_start = log_decay.cumsum(2).exp()
    system = (rate * key) @ key.mT * between
    solved = torch.linalg.solve_triangular(
        system, rate * torch.cat([value, key * from_start], -1), upper=False, unitriangular=True
    )
    written, recalled = solved.split([value.shape[-1], key.shape[-1]], -1)
    steps = (
        written,
        recalled,
        query * from_start,
        query @ key.mT * between,
        key.mT * between[:, :, -1:],
        from_start[:, :, -1:],
    )

    state = empty = value.new_zeros(value.shape[1], key.shape[-1], value.shape[-1])
    outputs, starts = [], set(firsts.tolist())
    for number, (new, old, asking, scores, keys, kept) in enumerate(zip(*map(torch.unbind, steps), strict=True)):
        state = empty if number in starts else state
        correction = new - old @ state
        outputs.append((asking @ state + scores @ correction).transpose(0, 1))
        state = kept * state + keys @ correction
    return torch.cat(outputs)[rows].to(operands.value.dtype), state


class Recurrence(NamedTuple):
    """What a layer keeps of each row while replies are sampled."""

    recent: Tensor  # [rows, taps, key heads, channels]: the last tokens, as projected
    state: Tensor  # [rows, value heads, key width, value width]

    @staticmethod
    def read(layer: Any, hidden: Tensor) -> tuple[Output, "Recurrence"]:
        """A whole prompt, as one row."""
        projected, taps = project(layer, hidden), layer.linear_attn.conv_kernel_size
        read, state = chunked(
            convolve(layer, projected, torch.arange(len(hidden), device=hidden.device)), [len(hidden)]
        )
        recent = functional.pad(projected[-taps:], (0, 0, 0, 0, taps, 0))[-taps:]
        return finish(layer, hidden, read), Recurrence(recent[None], state[None])

    def step(self, layer: Any, hidden: Tensor) -> Output:
        """One more token per row."""
        rows, taps = self.recent.shape[:2]
        self.recent.copy_(torch.cat([self.recent[:, 1:], project(layer, hidden)[:, None]], 1))
        operands = convolve(layer, self.recent.flatten(0, 1), torch.arange(taps, device=hidden.device).repeat(rows))
        query, key, value, log_decay, rate = _normalised(Operands(*(operand[taps - 1 :: taps] for operand in operands)))
        self.state.mul_(log_decay.exp()[..., None, None])
        correction = rate[..., None, None] * (value[:, :, None] - key[:, :, None] @ self.state)
        self.state.addcmul_(key[..., None], correction)
        return finish(layer, hidden, (query[:, :, None] @ self.state)[:, :, 0].to(hidden.dtype))
