"""A layer's feed-forward part, dense or a mixture of experts, and the routers' load-balancing loss."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from jori.tasks.training.mesh import Mesh, Slice

# The hidden states. A layer with experts adds its routing, [2, tokens, experts]: the probabilities, and 1 where chosen.
Output = Tensor | tuple[Tensor, Tensor]


def feed_forward(layer: Any, hidden: Tensor) -> Output:
    mlp, normed = layer.mlp, layer.post_attention_layernorm(hidden)
    if not hasattr(mlp, "experts"):
        return hidden + mlp(normed)
    logits, shares, chosen = mlp.gate(normed)
    added = mlp.experts(normed, chosen, shares)
    if hasattr(mlp, "shared_expert"):
        added = added + mlp.shared_expert_gate(normed).sigmoid() * mlp.shared_expert(normed)
    probabilities = logits.float().softmax(-1)
    return hidden + added, torch.stack([probabilities, torch.zeros_like(probabilities).scatter(1, chosen, 1)])


def hidden_of(output: Output) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class Routing(NamedTuple):
    """The sum of the routing of the layers so far."""

    total: Tensor | None = None
    layers: int = 0

    def plus(self, output: Output) -> "Routing":
        if isinstance(output, Tensor):
            return self
        return Routing(output[1] if self.total is None else self.total + output[1], self.layers + 1)

    def balanced(self, loss: Tensor, config: Any, mesh: Mesh, part: Slice, weights: np.ndarray) -> Tensor:
        """The same value as `loss`, with the gradient of the load-balancing loss (https://arxiv.org/abs/2101.03961).

        That loss is taken per sample, as transformers does for a batch of one, and weighs as much as the sample's
        tokens together. Taken per pack or per rank, it would depend on the packing and the mesh.
        """
        if self.total is None or not self.total.requires_grad or not config.router_aux_loss_coef:
            return loss
        lengths, size, device = np.array(part.lengths), len(part.tokens), self.total.device
        numbers = np.arange(len(lengths)).repeat(lengths)[mesh.sequence_rank * size :][:size]
        owners = torch.from_numpy(numbers).to(device, non_blocking=True)
        probabilities, chosen = self.total
        own = torch.cat([chosen.detach(), torch.from_numpy(weights[:, None]).to(chosen, non_blocking=True)], 1).double()
        per_sample = own.new_zeros(len(lengths), own.shape[1]).index_add_(0, owners, own)
        if mesh.sequence_group is not None:
            dist.all_reduce(per_sample, group=mesh.sequence_group)
        decisions = torch.from_numpy(lengths[:, None] * self.layers).to(per_sample, non_blocking=True)
        factors = per_sample[:, :-1] * per_sample[:, -1:] / decisions**2
        imbalance = config.router_aux_loss_coef * chosen.shape[1] * (probabilities * factors.float()[owners]).sum()
        return loss + (imbalance - imbalance.detach())
