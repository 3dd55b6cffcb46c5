"""The weighted cross-entropy of the learned tokens, without ever holding all their logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jori.tasks.training.cpu import product

_LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 29}


def loss_and_gradient(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.float().log_softmax(-1)
    loss = -(logs.gather(1, labels[:, None])[:, 0] * weights).sum()
    gradient = logs.exp_().scatter_add_(1, labels[:, None], -torch.ones_like(weights)[:, None]).mul_(weights[:, None])
    return loss, gradient.to(logits.dtype)


def logits_at_once(device: torch.device) -> int:
    return _LOGITS_AT_ONCE[device.type]


class _HeadLoss(torch.autograd.Function):
    """Works out each chunk's gradient while its logits are at hand, so none is computed twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        head: Tensor,
        labels: Tensor,
        weights: Tensor,
        score: Callable,
        wanted: tuple[bool, bool],
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        of_hidden = torch.zeros_like(hidden) if wanted[0] else None
        of_head = torch.zeros_like(head, dtype=torch.float32) if wanted[1] else None
        step = max(logits_at_once(hidden.device) // len(head), 1)
        for chunk in (slice(start, start + step) for start in range(0, len(hidden), step)):
            loss, gradient = score(product(hidden[chunk], head), labels[chunk], weights[chunk])
            total += loss
            if of_hidden is not None:
                of_hidden[chunk] = product(gradient, head.T)
            if of_head is not None:
                of_head += product(gradient.T, hidden[chunk].T)
        context.gradients = of_hidden, None if of_head is None else of_head.to(head.dtype)
        return total

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(None if one is None else one.mul_(outer) for one in gradients), None, None, None, None


def head_loss(
    hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor, score: Callable = loss_and_gradient
) -> Tensor:
    """A sum, never a mean, so that a slice without a learned token gives 0 and still has a backward pass."""
    wanted = tuple(torch.is_grad_enabled() and one.requires_grad for one in (hidden, head))
    return _HeadLoss.apply(hidden, head, labels, weights, score, wanted)
