"""AdamW, its schedule, and a form of it whose bfloat16 weights lose no update."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jori.schemas.train import OptimiserSettings
from jori.tasks.training.learner import Learner, local


def rounded(exact: Tensor) -> Tensor:
    """To one of the two nearest bfloat16 values, with the odds that make it right on average."""
    bits = exact.view(torch.int32)
    return ((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32).bfloat16()


def _update(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, factors: Tensor) -> None:
    beta1, beta2, shrink, rate, correction, least = factors.unbind()
    exact = gradient.float()
    new_mean, new_square = mean.float().lerp(exact, 1 - beta1), square.float().lerp(exact * exact, 1 - beta2)
    weight.copy_(rounded(weight.float() * shrink - rate * new_mean / (new_square.sqrt() / correction + least)))
    mean.copy_(rounded(new_mean))
    square.copy_(rounded(new_square))


class RoundingAdamW(torch.optim.Optimizer):
    """Most updates are far smaller than a bfloat16 step, and rounding to the nearest would drop them all."""

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], compiling: bool) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": 1e-8})
        self._update: Callable[..., None] = torch.compile(_update, dynamic=True) if compiling else _update

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (beta1, beta2), rate, factors = group["betas"], group["lr"], None
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state.update(
                        step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                    )
                step = float(state["step"].add_(1))
                if factors is None:
                    step_factors = (
                        1 - rate * group["weight_decay"],
                        rate / (1 - beta1**step),
                        math.sqrt(1 - beta2**step),
                    )
                    factors = torch.tensor([beta1, beta2, *step_factors, group["eps"]], device=weight.device)
                self._update(
                    *(
                        local(tensor).view(-1)
                        for tensor in (weight.data, weight.grad, state["exp_avg"], state["exp_avg_sq"])
                    ),
                    factors,
                )


def make_optimiser(learner: Learner) -> torch.optim.Optimizer:
    settings, family = learner.settings.optimiser, learner.family
    tower = set(family.tower.parameters()) - {
        weight for projector in family.projectors for weight in projector.parameters()
    }
    kinds: dict[tuple[bool, bool], list[Tensor]] = {}
    for weight in learner.parameters():
        if weight.requires_grad:
            kinds.setdefault((weight in tower, weight.ndim > 1), []).append(weight)
    groups = [
        {
            "params": weights,
            "factor": settings.vision_factor if sees else 1.0,
            "weight_decay": settings.weight_decay * is_matrix,
        }
        for (sees, is_matrix), weights in kinds.items()
    ]
    betas = settings.beta1, settings.beta2
    if learner.precision == "bfloat16":
        return RoundingAdamW(groups, betas, learner.compiling)
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, fused=True)


def learning_rate(settings: OptimiserSettings, peak: float, step: int, steps: int) -> float:
    """`step` counts from 1 within its stage."""
    warmup = math.ceil(settings.warmup_share * steps)
    if step <= warmup:
        return peak * step / warmup
    falling = (1 + math.cos(math.pi * (step - warmup - 1) / max(steps - warmup - 1, 1))) / 2
    return peak * (settings.final_factor + (1 - settings.final_factor) * falling)
