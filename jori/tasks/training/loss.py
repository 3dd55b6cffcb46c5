"""The cross-entropy of the learned tokens, summed or one by one, without ever holding all their logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from jori.infra.models.cpu import add_to, product

_LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 29}


def loss_and_gradient(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    logs = logits.float().log_softmax(-1)
    loss = -(logs.gather(1, labels[:, None])[:, 0] * weights).sum()
    gradient = logs.exp_().scatter_add_(1, labels[:, None], -torch.ones_like(weights)[:, None]).mul_(weights[:, None])
    return loss, gradient.to(logits.dtype)


def logits_at_once(device: torch.device) -> int:
    return _LOGITS_AT_ONCE[device.type]


def _chunks(hidden: Tensor, head: Tensor) -> list[slice]:
    step = max(logits_at_once(hidden.device) // len(head), 1)
    return [slice(start, start + step) for start in range(0, len(hidden), step)]


def _through_head(
    hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor, score: Callable, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, and the wanted ones of its gradients for `hidden` and `head`."""
    total = hidden.new_zeros((), dtype=torch.float32)
    of_hidden = torch.zeros_like(hidden) if wanted[0] else None
    chunks = _chunks(hidden, head)
    of_head = torch.zeros_like(head, dtype=torch.float32) if wanted[1] and len(chunks) != 1 else None
    for chunk in chunks:
        loss, gradient = score(product(hidden[chunk], head), labels[chunk], weights[chunk])
        total += loss
        if of_hidden is not None:
            of_hidden[chunk] = product(gradient, head.T)
        if of_head is not None:
            add_to(of_head, product(gradient.T, hidden[chunk].T))
        elif wanted[1]:  # a single chunk needs no sum
            of_head = product(gradient.T, hidden[chunk].T)
    return total, of_hidden, None if of_head is None else of_head.to(head.dtype)


class _HeadLoss(torch.autograd.Function):
    """Has its gradients from the forward pass, so no logit is computed twice."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        total, *context.gradients = _through_head(*arguments)
        return total

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(None if gradient is None else gradient.mul_(outer) for gradient in gradients), None, None, None, None


def head_loss(
    hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor, score: Callable = loss_and_gradient
) -> Tensor:
    """A sum, never a mean, so that a slice without a learned token gives 0 and still has a backward pass."""
    wanted = tuple(torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, head))
    return _HeadLoss.apply(hidden, head, labels, weights, score, wanted)


class _LogProbs(torch.autograd.Function):
    """The gradient is that of a cross-entropy whose weights become known only in the backward pass."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, head: Tensor, labels: Tensor, score: Callable) -> Tensor:
        context.save_for_backward(hidden, head, labels)
        context.score, logs = score, hidden.new_zeros(len(hidden), dtype=torch.float32)
        for chunk in _chunks(hidden, head):
            logs[chunk] = -cross_entropy(product(hidden[chunk], head).float(), labels[chunk], reduction="none")
        return logs

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, labels = context.saved_tensors
        return *_through_head(hidden, head, labels, -outer, context.score, context.needs_input_grad)[1:], None, None


def log_probs(hidden: Tensor, head: Tensor, labels: Tensor, score: Callable = loss_and_gradient) -> Tensor:
    return _LogProbs.apply(hidden, head, labels, score)
