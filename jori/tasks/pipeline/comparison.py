"""Evaluation settings under which a model's scores before and after training can be compared."""

import json
from typing import Any

from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.models import VLLM
from jori.schemas.train import TrainSettings
from jori.tasks.pipeline.subflows import evaluating
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.models import resolve_model


def held_out_seed(train: TrainSettings) -> int:
    return train.seed if train.held_out.seed is None else train.held_out.seed


def on_held_out_rows(scoring: EvaluateSettings, train: TrainSettings) -> EvaluateSettings:
    """Takes every model's loss on the rows that this training holds out. A base model knows of no split."""
    split = {"share": train.held_out.share or 1, "seed": held_out_seed(train)}
    split |= scoring.held_out.model_dump(exclude_none=True)
    return scoring.model_copy(update={"held_out": scoring.held_out.model_copy(update=split)})


def evaluating_base_model(scoring: EvaluateSettings, train: TrainSettings) -> EvaluateSettings:
    """Scores the model that the training starts from, and shows it images as large as the trained model sees them."""
    model, role, fields = resolve_model(train), scoring.models.default, dict[str, Any]()
    if train.images.max_pixels:
        limits = Encoder(model, train).vision.limits
        fields = {"extra": role.extra | {"mm_processor_kwargs": limits}}  # part of a stored reply's key
        if role.url == VLLM:
            fields["vllm_args"] = [*role.vllm_args, "--mm-processor-kwargs", json.dumps(limits)]
    return evaluating(scoring, model.name, revision=model.revision, **fields)
