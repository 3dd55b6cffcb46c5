"""GRPO's loss. The weights that sampled a reply are the ones being updated, so PPO's clipping would never bind."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jori.infra.runner import batches
from jori.tasks.training.learner import Learner
from jori.tasks.training.packs import Pack, Sample
from jori.tasks.training.step import Loaded, add_gradients, unreadable_samples

_MOST_IMPORTANCE = 3.0


class Rollout(NamedTuple):
    sample: Sample  # the prompt, and the reply as what is learned
    advantage: float
    log_probs: np.ndarray | None = None  # as a server worked them out


def advantages(rewards: Sequence[float]) -> list[float]:
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    return ((np.array(rewards) - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)).tolist()


def reinforce(
    learner: Learner,
    reference: Learner | None,
    load: Callable[[Pack], Loaded],
    rollouts: Sequence[Rollout],
    max_length: int,
) -> tuple[float, float | None, int]:
    """Leaves the gradients. Returns the loss, the mean KL divergence, and the tokens that were run, over all ranks."""
    mesh, settings = learner.mesh, learner.settings.grpo
    by_token = settings.average == "token"
    (denominator,) = mesh.total_of_groups(sum(one.sample.learned.sum() if by_token else 1 for one in rollouts))
    # A reply that is no better or worse than the rest of its group has no gradient, unless it is pulled back.
    useful = [one for one in rollouts if one.advantage or reference]
    packs = list(batches(useful, lambda one: len(one.sample.tokens), max_length))
    packs += [[_filler(learner)]] * (mesh.most(len(packs)) - len(packs))
    divergences = [torch.zeros((), device=mesh.device)]

    def losses() -> Iterator[Tensor]:
        for pack in packs:
            loaded = load([one.sample for one in pack])
            part, counts = loaded.part, np.array([one.sample.learned.sum() for one in pack])
            weights = ~unreadable_samples(mesh, [loaded])[0] / (denominator or 1) / (1 if by_token else counts.clip(1))

            def each_token(
                values: np.ndarray, first: int = part.first_learned, count: int = len(part.learned)
            ) -> Tensor:
                return torch.from_numpy(values[first : first + count]).to(mesh.device, torch.float32)

            logs = learner(part, loaded.pixels, None, settings.temperature)
            ratios, weight = (logs - logs.detach()).exp(), each_token(weights.repeat(counts))
            loss = -ratios * each_token(np.array([one.advantage for one in pack]).repeat(counts))
            if sampled := [one.log_probs for one in pack if one.log_probs is not None]:
                # A server's kernels give slightly other probabilities: truncated importance sampling makes up for it.
                loss = loss * (logs.detach() - each_token(np.concatenate(sampled))).exp().clamp(max=_MOST_IMPORTANCE)
            if reference:
                with torch.no_grad():
                    before = reference(part, loaded.pixels, None, settings.temperature)
                divergence = ((before - logs).exp() - (before - logs) - 1) * ratios
                divergences.append((divergence.detach() * weight).sum())
                loss = loss + settings.beta * divergence
            yield mesh.size * (loss * weight).sum()

    loss, kl = mesh.total(add_gradients(learner, losses()) / mesh.size, torch.stack(divergences).sum())
    (tokens,) = mesh.total_of_groups(sum(len(one.sample.tokens) for one in useful))
    return loss, kl if reference else None, int(tokens)


def _filler(learner: Learner) -> Rollout:
    """For a rank with fewer packs than another, since they gather weights together."""
    length = learner.mesh.sequence
    positions = np.zeros((learner.family.position_axes, length), int)
    return Rollout(Sample("", np.zeros(length, int), np.zeros(length, bool), positions, ()), 0)
