"""A model's loss on the held-out rows of a jori OUTPUT, row by row, for the evaluate flow."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from jori.infra.runner import batches
from jori.schemas.train import TrainSettings
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.lanes import Lane
from jori.tasks.training.data.plan import plan_data
from jori.tasks.training.learner import Learner
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.models import load_weights, resolve_model
from jori.tasks.training.notes import read_notes, unseen_split
from jori.tasks.training.step import IMAGE_THREADS, load, sample_log_probs

_MAX_LENGTH = 32_768
_PACK_ROWS = 16


class HeldOutLoss:
    def __init__(self, name: str, revision: str | None) -> None:
        self._settings = settings = TrainSettings(model=name, revision=revision, max_length=_MAX_LENGTH, compile=False)
        model = resolve_model(settings)
        self._notes = read_notes(model.name) if model.stamp else {}
        self._encoder = Encoder(model, settings)
        self._learner = Learner(load_weights(model), settings, join_mesh(settings.parallel, 1), frozen=True)

    @torch.no_grad()
    def measure(self, source: str, share: float | None, seed: int | None, rows: int) -> list[dict[str, Any]]:
        """By default on the rows that its training held out, or on any if it never saw this source."""
        held_out, usual = unseen_split(self._notes, source, share, seed), self._settings.held_out
        plan = plan_data(source, "/", self._settings.model_copy(update={"held_out": usual.model_copy(update=held_out)}))
        lane, found = Lane(plan, 0, None, self._encoder), dict[str, dict[str, Any]]()
        with ThreadPoolExecutor(IMAGE_THREADS) as threads:
            # In the order of the rows, since packing by length would choose other rows for another tokenizer.
            while len(found) < rows and (samples := lane.next_samples(min(_PACK_ROWS, rows - len(found)))[0]):
                for pack in batches(samples, lambda sample: len(sample.tokens), _MAX_LENGTH):
                    loaded = load(self._learner, self._encoder.pixels, threads, pack)
                    logs = sample_log_probs(self._learner, loaded).tolist()
                    for sample, log_prob, unreadable in zip(pack, logs, loaded.unreadable, strict=True):
                        if not unreadable:
                            subject = sample.images[0].path if sample.images else sample.id
                            row = found.setdefault(
                                sample.id, {"id": sample.id, "subject": subject, "loss": 0.0, "tokens": 0}
                            )
                            row.update(
                                loss=row["loss"] - log_prob, tokens=row["tokens"] + int(sample.learned[1:].sum())
                            )
        return list(found.values())
