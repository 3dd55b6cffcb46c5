"""Direct preference optimisation, on packs of pairs."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from jori.tasks.training.learner import Learner
from jori.tasks.training.methods.base import Figures, Method
from jori.tasks.training.methods.reference import looked_up, reference_log_probs
from jori.tasks.training.step import Loaded, Measured, add_gradients, sample_log_probs, tally, unreadable_samples


class Dpo(Method):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reference = reference_log_probs(self)

    def learn(self, prepared: list[Loaded], step: int) -> tuple[Measured, Figures]:
        return prefer(self.learner, prepared, [looked_up(self._reference, one.pack) for one in prepared])

    @torch.no_grad()
    def held_out(self) -> Figures:
        sums, pairs = dict.fromkeys(("loss", "margin", "accuracy"), 0.0), 0.0
        for pack, counts in self.held_out_turns():
            reference = looked_up(self._reference if counts else {}, pack)
            measured, figures = prefer(self.learner, [self.load(pack)], [reference])
            pairs += measured.weight
            sums["loss"] += measured.loss_sum
            for name, mean in figures.items():
                sums[name] += mean * measured.weight
        return {f"held_out_{name}": total / pairs for name, total in sums.items()} if pairs else {}


def prefer(learner: Learner, batch: Sequence[Loaded], references: Sequence[np.ndarray]) -> tuple[Measured, Figures]:
    """Leaves the gradients of the mean loss of a pair, if enabled. A pair without its reference does not count."""
    mesh, settings = learner.mesh, learner.settings.dpo
    unusable = (broken | np.isnan(own) for broken, own in zip(unreadable_samples(mesh, batch), references, strict=True))
    usable = [~own.reshape(-1, 2).any(1) for own in unusable]
    chosen = [sample for one, own in zip(batch, usable, strict=True) for sample in compress(one.pack[::2], own)]
    pairs, chosen_tokens = mesh.total_of_groups(len(chosen), sum(int(sample.learned.sum()) for sample in chosen))
    margins: list[Tensor] = []

    def losses() -> Iterator[Tensor]:
        for one, reference, own in zip(batch, references, usable, strict=True):
            places = torch.from_numpy(np.flatnonzero(own)).to(mesh.device)
            logs = sample_log_probs(learner, one).view(-1, 2)[places]
            gains = logs - torch.from_numpy(reference).to(mesh.device).view(-1, 2)[places]
            margin = settings.beta * (gains[:, 0] - gains[:, 1])
            margins.append(margin.detach())
            imitation = -logs[:, 0].sum() / (chosen_tokens or 1)
            yield mesh.size * (-logsigmoid(margin).sum() / (pairs or 1) + settings.sft_weight * imitation)

    loss = float(add_gradients(learner, losses())) / mesh.size
    all_margins = torch.cat(margins)
    loss, margin, ahead = mesh.total_of_groups(loss, float(all_margins.sum()), int((all_margins > 0).sum()))
    counts = tally(mesh, [sample for one in batch for sample in one.pack], sum((~own).sum() for own in usable))
    return Measured(loss * pairs, pairs, *counts), {"margin": margin / (pairs or 1), "accuracy": ahead / (pairs or 1)}
