"""Group relative policy optimisation (https://arxiv.org/abs/2402.03300): sample replies, reward them, and move
towards the better ones of each group.

The weights that sampled a reply are the ones being updated, so PPO's clipping would never bind.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jori.infra.runner import batches
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.learner import Learner
from jori.tasks.training.methods.base import Method, Metrics
from jori.tasks.training.methods.sampling import Reply, Request, make_sampler
from jori.tasks.training.models import load_weights
from jori.tasks.training.packs import Pack, Sample
from jori.tasks.training.plain import make_learner
from jori.tasks.training.rewards import Verdict, judge
from jori.tasks.training.step import LoadedPack, StepTotals, add_gradients, tally, unreadable_samples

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
    load: Callable[[Pack], LoadedPack],
    rollouts: Sequence[Rollout],
    max_length: int,
) -> tuple[float, float | None, int]:
    """Leaves the gradients. Returns the loss, the mean KL divergence, and the tokens that were run, over all ranks."""
    mesh, settings = learner.mesh, learner.settings.grpo
    by_token = settings.average == "token"
    (denominator,) = mesh.total_of_groups(sum(rollout.sample.learned.sum() if by_token else 1 for rollout in rollouts))
    # A reply that is no better or worse than the rest of its group has no gradient, unless it is pulled back.
    useful = [rollout for rollout in rollouts if rollout.advantage or reference]
    packs = list(batches(useful, lambda rollout: len(rollout.sample.tokens), max_length))
    packs += [[_filler(learner)]] * (mesh.most(len(packs)) - len(packs))
    divergences = [torch.zeros((), device=mesh.device)]

    def losses() -> Iterator[Tensor]:
        for pack in packs:
            loaded = load([rollout.sample for rollout in pack])
            part, counts = loaded.part, np.array([rollout.sample.learned.sum() for rollout in pack])
            weights = ~unreadable_samples(mesh, [loaded])[0] / (denominator or 1) / (1 if by_token else counts.clip(1))

            def each_token(
                values: np.ndarray, first: int = part.first_learned, count: int = len(part.learned)
            ) -> Tensor:
                return torch.from_numpy(values[first : first + count]).to(mesh.device, torch.float32)

            logs = learner(part, loaded.pixels, None, settings.temperature)
            ratios, weight = (logs - logs.detach()).exp(), each_token(weights.repeat(counts))
            loss = -ratios * each_token(np.array([rollout.advantage for rollout in pack]).repeat(counts))
            if sampled := [rollout.log_probs for rollout in pack if rollout.log_probs is not None]:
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
    (tokens,) = mesh.total_of_groups(sum(len(rollout.sample.tokens) for rollout in useful))
    return loss, kl if reference else None, int(tokens)


def _filler(learner: Learner) -> Rollout:
    """For a rank with fewer packs than another, since they gather weights together."""
    length = learner.mesh.sequence
    positions = np.zeros((learner.family.position_axes, length), int)
    return Rollout(Sample("", np.zeros(length, int), np.zeros(length, bool), positions, ()), 0)


class Grpo(Method):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        learner, self.settings = self.learner, self.job.settings.grpo
        self._sampler = make_sampler(self.job, learner, self.encoder)
        self._is_current, self._reference = False, None
        if self.settings.beta:
            alike = learner.settings.model_copy(update={"precision": learner.precision})
            self._reference = make_learner(load_weights(self.job.model), self.encoder, alike, self.mesh, frozen=True)
        self._held = self._sampler.held_bytes + (self._reference.held_bytes() if self._reference else 0)
        learner.room -= self._held

    def close(self) -> None:
        self.learner.room += self._held
        del self._sampler, self._reference

    def draw(self, lane: int, reader: Packer) -> tuple[Pack, Counter[str]]:
        return reader.next_samples(len(range(lane, self.settings.problems, self.job.plan.lanes)))

    def prepare(self, packs: Sequence[Pack]) -> list[tuple[tuple[int, int], Sample]]:
        """Each prompt with its place in the step, which seeds its replies on any mesh."""
        by_lane = zip(self.lanes, packs, strict=True)
        return [((lane, number), prompt) for lane, pack in by_lane for number, prompt in enumerate(pack)]

    def learn(self, prepared: list[tuple[tuple[int, int], Sample]], step: int) -> tuple[StepTotals, Metrics]:
        settings, prompts = self.settings, [prompt for _, prompt in prepared]
        asked = [Request(prompt, (self.job.settings.seed, step, *place)) for place, prompt in prepared]
        groups = self._replies(asked, settings.samples, settings.temperature)
        self._is_current = False
        verdicts = [
            [self._judge(prompt, reply) for reply in group] for prompt, group in zip(prompts, groups, strict=True)
        ]
        rollouts = [
            Rollout(self._continued(prompt, reply), advantage, reply.log_probs)
            for prompt, group, group_verdicts in zip(prompts, groups, verdicts, strict=True)
            for reply, advantage in zip(group, advantages([verdict.reward for verdict in group_verdicts]), strict=True)
        ]
        max_length = self.job.plan.stages[self.stage].max_length
        loss, kl, tokens = reinforce(self.learner, self._reference, self.load, rollouts, max_length)
        counts = tally(self.mesh, prompts, sum(not group for group in groups))
        figures = self._means(list(itertools.chain(*groups)), list(itertools.chain(*verdicts)))
        return StepTotals(loss, 1, tokens, *counts[1:]), figures | {"kl": kl}

    def held_out(self) -> Metrics:
        """One greedy reply to each problem."""
        if not self.held_out_packs:
            return {}
        prompts = list(itertools.chain(*self.held_out_packs))[self.mesh.data_rank :: self.mesh.data]
        groups = self._replies([Request(prompt, (0,)) for prompt in prompts], 1, 0)
        verdicts = [
            self._judge(prompt, reply) for prompt, group in zip(prompts, groups, strict=True) for reply in group
        ]
        figures = self._means(list(itertools.chain(*groups)), verdicts)
        return {f"held_out_{name}": figures[name] for name in ("reward", "accuracy")}

    def _replies(self, asked: Sequence[Request], count: int, temperature: float) -> list[list[Reply]]:
        """The ranks of a sequence group share out the sampling. A prompt with an unreadable image gets no reply."""
        mesh = self.mesh
        if not self._is_current:
            self._sampler.update()
            self._is_current = True
        groups = self._sampler.sample(asked[mesh.sequence_rank :: mesh.sequence], count, temperature)
        if mesh.sequence_group is None:
            return groups
        shares: list[Iterator[list[Reply]]] = list(map(iter, mesh.gathered(groups, mesh.sequence_group)))
        return [next(shares[number % mesh.sequence]) for number in range(len(asked))]

    def _judge(self, prompt: Sample, reply: Reply) -> Verdict:
        assert prompt.problem
        if not reply.ended:
            return Verdict(0, False)
        text = self.encoder.chat_tokenizer.plain.decode(reply.tokens[:-1].tolist(), skip_special_tokens=False)
        return judge(prompt.problem, text, self.encoder.vision.convention, self.settings.rewards)

    def _continued(self, prompt: Sample, reply: Reply) -> Sample:
        tokens = np.concatenate([prompt.tokens, reply.tokens])
        return self.encoder.sample(prompt.id, tokens, np.arange(len(tokens)) >= len(prompt.tokens), prompt.images)

    def _means(self, replies: Sequence[Reply], verdicts: Sequence[Verdict]) -> Metrics:
        sums = {
            "reward": sum(verdict.reward for verdict in verdicts),
            "accuracy": sum(verdict.right for verdict in verdicts),
            "reply_tokens": sum(len(reply.tokens) for reply in replies),
        }
        count, *totals = self.mesh.total_of_groups(len(replies), *sums.values())
        return {name: total / (count or 1) for name, total in zip(sums, totals, strict=True)}
