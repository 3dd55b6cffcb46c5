"""bfloat16 attention on a CPU, from plain matrix products.

Without AMX, torch's fused kernel reaches a quarter of the speed of oneDNN's products. This goes through a head's scores
in blocks that fit the cache, and computes them again in the backward pass, so its memory too is linear in the length.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jori.infra.models import cpu

_QUERIES_PER_BLOCK = 1024
_CAUSAL_QUERIES_PER_BLOCK = 256  # smaller blocks skip more of the masked scores
_MIN_MEAN_SCORES = 1 << 15  # of a sample and key-value head; below it, the calls cost more than they save
_MAX_THREADS = 8  # many threads share one block badly, while the fused kernel gives each its own


def blocks_are_faster(lengths: Sequence[int], query: Tensor, key: Tensor) -> bool:
    if not (query.is_cpu and query.dtype == torch.bfloat16 and cpu.has_bfloat16()) or cpu.has_amx():
        return False
    scores = sum(length**2 for length in lengths) * query.shape[1] // key.shape[1]
    return scores >= _MIN_MEAN_SCORES * len(lengths) and torch.get_num_threads() <= _MAX_THREADS


def _heads(lengths: Sequence[int], shared: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """For each sample and key-value head, a view of each tensor: [tokens, its heads that belong to that one, width]."""
    samples = zip(*(tensor.split(list(lengths)) for tensor in tensors), strict=True)
    return itertools.chain.from_iterable(
        zip(*(tensor.chunk(shared, 1) for tensor in sample), strict=True) for sample in samples
    )


def _matrices(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scores are rounded to bfloat16. Taking their mean from the keys makes them small, and changes no softmax
    (https://arxiv.org/abs/2410.02367)."""
    return (query * query.shape[2] ** -0.5).flatten(0, 1), (key - key.mean(0))[:, 0], value[:, 0].contiguous()


@functools.cache
def _causal_mask(size: int, heads: int, dtype: torch.dtype) -> Tensor:
    return torch.full((size, size), -torch.inf, dtype=dtype).triu_(1).repeat_interleave(heads, 0)


def _blocks(causal: bool, queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block's rows of `queries`, the keys that they see, and their probabilities."""
    heads, size = len(queries) // len(keys), _CAUSAL_QUERIES_PER_BLOCK if causal else _QUERIES_PER_BLOCK
    for first in range(0, len(keys), size):
        last = min(first + size, len(keys))
        rows, seen = slice(first * heads, last * heads), slice(last if causal else None)
        scores = queries[rows] @ keys[seen].T
        if causal:
            scores[:, first:].add_(_causal_mask(size, heads, scores.dtype)[: len(scores), : last - first])
        yield rows, seen, scores.softmax(-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, lengths: Sequence[int], causal: bool, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        context.lengths, context.causal, outputs = lengths, causal, torch.empty_like(inputs[0])
        for output, *head in _heads(lengths, inputs[1].shape[1], outputs, *inputs):
            queries, keys, values = _matrices(*head)
            blocks = [probabilities @ values[seen] for _, seen, probabilities in _blocks(causal, queries, keys)]
            output.copy_(torch.cat(blocks).view_as(output))
        return outputs

    @staticmethod
    def backward(context: Any, of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors
        gradients = list(map(torch.empty_like, inputs))
        heads = _heads(context.lengths, inputs[1].shape[1], of_outputs, *gradients, *inputs)
        for of_output, of_query, of_key, of_value, *head in heads:
            queries, keys, values = _matrices(*head)
            of_rows, of_queries = of_output.flatten(0, 1).contiguous(), torch.empty_like(queries)
            of_keys, of_values = torch.zeros(2, *keys.shape)  # they add up over blocks, so in float32
            for rows, seen, probabilities in _blocks(context.causal, queries, keys):
                of_values[seen].add_(probabilities.T @ of_rows[rows])
                of_scores = torch._softmax_backward_data(of_rows[rows] @ values[seen].T, probabilities, -1, keys.dtype)
                torch.mm(of_scores, keys[seen], out=of_queries[rows])
                of_keys[seen].add_(of_scores.T @ queries[rows])
            torch.mul(of_queries.view_as(of_query), keys.shape[1] ** -0.5, out=of_query)
            of_key[:, 0], of_value[:, 0] = of_keys, of_values
        return None, None, *gradients


def attend_in_blocks(lengths: Sequence[int], causal: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Within each sample. Tensors are [tokens, heads, width]."""
    return _Attention.apply(lengths, causal, query, key, value)
