"""Direct preference optimisation (https://arxiv.org/abs/2305.18290), on packs of pairs.

The reference log-probabilities are computed once, before the stage's first step, and kept with its checkpoints.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import logsigmoid

from jori.infra import storage
from jori.tasks.training.learner import Learner
from jori.tasks.training.methods.base import Method, Metrics
from jori.tasks.training.packs import Pack, Sample
from jori.tasks.training.step import LoadedPack, StepTotals, add_gradients, sample_log_probs, tally, unreadable_samples

Known = dict[int, float]  # by a sample's key; NaN if its image could not be read
_ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f8")])
_SECONDS_PER_SAVE = 300


def _sample_key(sample: Sample) -> int:
    paths = "\n".join(image.path for image in sample.images).encode(errors="replace")
    return xxhash.xxh3_64_intdigest(sample.tokens.tobytes() + sample.learned.tobytes() + paths)


def looked_up(known: Known, pack: Pack) -> np.ndarray:
    return np.array([known.get(_sample_key(sample), math.nan) for sample in pack])


@torch.no_grad()
def reference_log_probs(method: Method) -> Known:
    """The lanes are read to the stage's end, so no second model is held, and each pair costs one pass in all."""
    mesh, steps = method.mesh, method.job.plan.stages[method.stage].steps
    path = f"{method.job.checkpoint_folder}/reference-{method.stage}"
    whole, partial = f"{path}.bin", f"{path}-so-far.bin"
    found = mesh.gathered(next(filter(storage.stat, (whole, partial)), None))[0]
    known: Known = dict(np.frombuffer(storage.read(found), _ENTRY).tolist()) if found else {}
    if found == whole:
        return known

    def save(file: str) -> float:
        if mesh.rank == 0:
            storage.write(file, np.array(list(known.items()), _ENTRY).tobytes())
        return time.monotonic()

    readers, saved = method.readers({}).values(), time.monotonic()
    training = (reader.next_pack()[0] for _ in range(steps) for reader in readers)
    for pack in itertools.chain((pack for pack, _ in method.held_out_turns()), training):
        pairs = zip(pack[::2], pack[1::2], strict=True)
        new = [sample for pair in pairs if not all(_sample_key(side) in known for side in pair) for sample in pair]
        if mesh.most(len(new)):
            loaded = method.load(new or pack[:2])
            logs = sample_log_probs(method.learner, loaded).cpu().numpy()
            logs[unreadable_samples(mesh, [loaded])[0]] = math.nan
            for rank_log_probs in mesh.gathered(dict(zip(map(_sample_key, new), logs.tolist(), strict=False))):
                known.update({key: value for key, value in rank_log_probs.items() if key not in known})
            if time.monotonic() - saved > _SECONDS_PER_SAVE:
                saved = save(partial)
    method.learner.release()
    save(whole)
    return known


class Dpo(Method):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reference = reference_log_probs(self)

    def learn(self, prepared: list[LoadedPack], step: int) -> tuple[StepTotals, Metrics]:
        return prefer(self.learner, prepared, [looked_up(self._reference, loaded.pack) for loaded in prepared])

    @torch.no_grad()
    def held_out(self) -> Metrics:
        sums, pairs = dict.fromkeys(("loss", "margin", "accuracy"), 0.0), 0.0
        for pack, counts in self.held_out_turns():
            reference = looked_up(self._reference if counts else {}, pack)
            measured, figures = prefer(self.learner, [self.load(pack)], [reference])
            pairs += measured.weight
            sums["loss"] += measured.loss_sum
            for name, mean in figures.items():
                sums[name] += mean * measured.weight
        return {f"held_out_{name}": total / pairs for name, total in sums.items()} if pairs else {}


def prefer(
    learner: Learner, batch: Sequence[LoadedPack], references: Sequence[np.ndarray]
) -> tuple[StepTotals, Metrics]:
    """Leaves the gradients of the mean loss of a pair, if enabled. A pair without its reference does not count."""
    mesh, settings = learner.mesh, learner.settings.dpo
    unusable = (
        broken | np.isnan(reference)
        for broken, reference in zip(unreadable_samples(mesh, batch), references, strict=True)
    )
    usable = [~mask.reshape(-1, 2).any(1) for mask in unusable]
    chosen = [sample for loaded, mask in zip(batch, usable, strict=True) for sample in compress(loaded.pack[::2], mask)]
    pairs, chosen_tokens = mesh.total_of_groups(len(chosen), sum(int(sample.learned.sum()) for sample in chosen))
    margins: list[Tensor] = []

    def losses() -> Iterator[Tensor]:
        for loaded, reference, mask in zip(batch, references, usable, strict=True):
            places = torch.from_numpy(np.flatnonzero(mask)).to(mesh.device)
            logs = sample_log_probs(learner, loaded).view(-1, 2)[places]
            gains = logs - torch.from_numpy(reference).to(mesh.device).view(-1, 2)[places]
            margin = settings.beta * (gains[:, 0] - gains[:, 1])
            margins.append(margin.detach())
            imitation = -logs[:, 0].sum() / (chosen_tokens or 1)
            yield mesh.size * (-logsigmoid(margin).sum() / (pairs or 1) + settings.sft_weight * imitation)

    loss = float(add_gradients(learner, losses())) / mesh.size
    all_margins = torch.cat(margins)
    loss, margin, ahead = mesh.total_of_groups(loss, float(all_margins.sum()), int((all_margins > 0).sum()))
    both_sides = [compress(loaded.pack, mask.repeat(2)) for loaded, mask in zip(batch, usable, strict=True)]
    counts = tally(mesh, list(itertools.chain(*both_sides)), sum((~mask).sum() for mask in usable))
    return StepTotals(loss * pairs, pairs, *counts), {"margin": margin / (pairs or 1), "accuracy": ahead / (pairs or 1)}
