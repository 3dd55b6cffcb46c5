"""A model's loss on rows of a jori OUTPUT that it has not learned, row by row, for the evaluate flow."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.train import HeldOutSettings, TrainSettings
from jori.tasks.training.data.content import KeySet
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.data.plan import Plan, plan_data
from jori.tasks.training.data.split import Split
from jori.tasks.training.history import (
    UnknownTraining,
    all_datasets,
    carried_keys,
    check_training_is_known,
    keys_of_datasets,
    read_notes,
    trained_keys,
)
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.models import load_weights, notes_folder, resolve_model
from jori.tasks.training.plain import make_learner
from jori.tasks.training.step import IMAGE_THREADS, load, sample_log_probs

_MAX_LENGTH = 32_768
_PACK_ROWS = 16
_ROWS_TO_RECOGNISE = 64


class HeldOutLoss:
    def __init__(self, name: str, revision: str | None, trained_on: Sequence[str] = ()) -> None:
        """`trained_on` stands in where the model itself cannot tell what it has learned."""
        self._settings = settings = TrainSettings(model=name, revision=revision, max_length=_MAX_LENGTH, compile=False)
        model = resolve_model(settings)
        self._folder, self._trained_on = notes_folder(model), trained_on
        self._notes = read_notes(self._folder) if self._folder else {}
        self._encoder = Encoder(model, settings)
        self._learner = make_learner(
            load_weights(model), self._encoder, settings, join_mesh(settings.parallel, 1), frozen=True
        )

    @functools.cached_property
    def _trained(self) -> KeySet:
        if self._folder and self._notes:
            try:
                check_training_is_known(self._folder)
                return trained_keys(self._folder)
            except UnknownTraining as error:
                if not self._trained_on:
                    raise UserError(
                        f"No row can be shown to be held out. {error} List the model's training data in trained_on."
                    ) from None
        named = [dataset for source in self._trained_on for dataset in plan_data(source, "/", self._settings).datasets]
        carried = carried_keys(self._folder) if self._folder else KeySet()
        return KeySet(carried.sorted, keys_of_datasets(named, Split(0, 0)).sorted)

    def _plan(self, source: str, share: float | None, seed: int | None) -> Plan:
        """By default the rows that its training held out, so that runs with one split are measured on the same."""
        plan = plan_data(source, "/", self._settings)

        def holding_out(share: float, seed: int) -> Plan:
            return plan.model_copy(
                update={"held_out": HeldOutSettings().model_copy(update={"share": share, "seed": seed})}
            )

        split = self._notes["held_out"] if "all_rows_known" in self._notes else {"share": 0, "seed": 0}
        if share is None:
            sample = Packer(holding_out(1, 0), 0, None, self._encoder).next_samples(_ROWS_TO_RECOGNISE)[0]
            is_named = any(dataset.source == storage.absolute(source) for dataset in all_datasets(self._notes))
            is_familiar = is_named or any(row.keys and row.keys.row in self._trained for row in sample)
            share = split["share"] if is_familiar else 1
        return holding_out(share or 1, split["seed"] if seed is None else seed)

    @torch.no_grad()
    def measure(
        self, source: str, share: float | None, seed: int | None, rows: int, by: str = "content"
    ) -> list[dict[str, Any]]:
        plan = self._plan(source, share, seed).model_copy(update={"split_by": by})
        lane = Packer(plan, 0, None, self._encoder, excluded=self._trained)
        found: dict[str, dict[str, Any]] = {}
        with ThreadPoolExecutor(IMAGE_THREADS) as threads:
            # In the order of the rows, since packing by length would choose other rows for another tokenizer.
            while len(found) < rows and (samples := lane.next_samples(min(_PACK_ROWS, rows - len(found)))[0]):
                for pack in batches(samples, lambda sample: len(sample.tokens), _MAX_LENGTH):
                    loaded = load(self._learner, self._encoder.pixels, threads, pack)
                    logs = sample_log_probs(self._learner, loaded).tolist()
                    for sample, log_prob, unreadable in zip(pack, logs, loaded.unreadable, strict=True):
                        if sample.keys and not unreadable:
                            subject = f"{sample.keys.group:016x}"
                            row = found.setdefault(
                                sample.id, {"id": sample.id, "subject": subject, "loss": 0.0, "tokens": 0}
                            )
                            row.update(
                                loss=row["loss"] - log_prob, tokens=row["tokens"] + int(sample.learned[1:].sum())
                            )
        return list(found.values())
