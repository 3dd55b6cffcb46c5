"""What the training loop asks of a method, and supervised fine-tuning. Every rank makes the same calls."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.lanes import Packer, held_out_packs, reserved_rows
from jori.tasks.training.history import inherited_keys
from jori.tasks.training.job import Job
from jori.tasks.training.learner import Learner
from jori.tasks.training.packs import Pack, image_tokens
from jori.tasks.training.step import LoadedPack, StepTotals, measure

Metrics = dict[str, Any]  # by the fields of StepRow


class Method(ABC):
    """A training objective. Each stage has an instance of its own."""

    def __init__(
        self, job: Job, stage: int, learner: Learner, encoder: Encoder, load: Callable[[Pack], LoadedPack]
    ) -> None:
        self.job, self.stage, self.learner, self.encoder, self.load = job, stage, learner, encoder, load
        inherited = inherited_keys(job)
        held_out = [held_out_packs(job.plan, number, encoder, inherited) for number in range(len(job.plan.stages))]
        self.mesh, self.held_out_packs = learner.mesh, held_out[stage]
        self._reserved = reserved_rows(job.plan, [sample for packs in held_out for pack in packs for sample in pack])
        self.lanes = range(self.mesh.data_rank, job.plan.lanes, self.mesh.data)

    def readers(self, states: dict[int, Any]) -> dict[int, Packer]:
        plan, reserved = self.job.plan, self._reserved
        return {lane: Packer(plan, self.stage, lane, self.encoder, states.get(lane), reserved) for lane in self.lanes}

    def held_out_turns(self) -> Iterator[tuple[Pack, bool]]:
        """This group's packs, and whether each counts or only keeps the ranks in step."""
        packs = self.held_out_packs
        for place in (first + self.mesh.data_rank for first in range(0, len(packs), self.mesh.data)):
            yield packs[place % len(packs)], place < len(packs)

    def draw(self, lane: int, reader: Packer) -> tuple[Pack, Counter[str]]:
        return reader.next_pack()

    def prepare(self, packs: Sequence[Pack]) -> Any:
        """Runs in a thread, during the step before. Sorted, the packs that data groups run together are most alike."""
        return list(map(self.load, sorted(packs, key=image_tokens)))

    @abstractmethod
    def learn(self, prepared: Any, step: int) -> tuple[StepTotals, Metrics]:
        """Leaves the step's gradients."""

    @abstractmethod
    def held_out(self) -> Metrics: ...

    def close(self) -> None:  # noqa: B027
        """Gives back what the stage held."""


class Sft(Method):
    def learn(self, prepared: list[LoadedPack], step: int) -> tuple[StepTotals, Metrics]:
        return measure(self.learner, prepared), {}

    @torch.no_grad()
    def held_out(self) -> Metrics:
        measured = [measure(self.learner, [self.load(pack)], [counts]) for pack, counts in self.held_out_turns()]
        weight = sum(result.weight for result in measured)
        return {"held_out_loss": sum(result.loss_sum for result in measured) / weight} if weight else {}
