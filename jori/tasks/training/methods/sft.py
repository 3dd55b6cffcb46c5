"""Supervised fine-tuning."""

import torch

from jori.tasks.training.methods.base import Figures, Method
from jori.tasks.training.step import Loaded, Measured, measure


class Sft(Method):
    def learn(self, prepared: list[Loaded], step: int) -> tuple[Measured, Figures]:
        return measure(self.learner, prepared), {}

    @torch.no_grad()
    def held_out(self) -> Figures:
        measured = [measure(self.learner, [self.load(pack)], [counts]) for pack, counts in self.held_out_turns()]
        weight = sum(one.weight for one in measured)
        return {"held_out_loss": sum(one.loss_sum for one in measured) / weight} if weight else {}
