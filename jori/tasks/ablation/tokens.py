"""Makes variants comparable: one pack length, and the tokens of the first by their number of steps."""

from collections.abc import Sequence
from statistics import fmean

from jori.schemas.train import TrainingStage, TrainSettings
from jori.tasks.ablation.plan import Variant
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.fitting import fit_to_data
from jori.tasks.training.data.lanes import Lane
from jori.tasks.training.data.plan import Plan, plan_data
from jori.tasks.training.models import resolve_model

_PACKS_TO_TELL = 64


def with_equal_length(output: str, variants: Sequence[Variant]) -> list[Variant]:
    """Where no setting gives max_length, all get the longest that any needs. Their batches would differ otherwise."""
    unset = [variant for variant in variants if variant.settings.max_length is None]
    lengths = [
        stage.max_length for variant in unset for stage in _fitted(output, variant.settings)[0].stages if stage.may_grow
    ]
    longest = {"max_length": max(lengths, default=None)}
    return [
        variant._replace(settings=variant.settings.model_copy(update=longest)) if variant in unset else variant
        for variant in variants
    ]


def _fitted(output: str, settings: TrainSettings) -> tuple[Plan, Encoder]:
    encoder = Encoder(resolve_model(settings), settings)
    return fit_to_data(plan_data(None, output, settings), encoder), encoder


def with_equal_tokens(output: str, variants: Sequence[Variant]) -> list[Variant]:
    """Stage by stage, where a variant has as many as the first; and else all its stages by one factor."""
    (first, *others) = [_stages(output, variant.settings) for variant in variants]
    budgets, equal = [steps * tokens for steps, tokens in first], list(variants[:1])
    for variant, stages in zip(variants[1:], others, strict=True):
        own = [steps * tokens for steps, tokens in stages]
        wanted = budgets if len(own) == len(budgets) else [one * sum(budgets) / sum(own) for one in own]
        given = [*variant.settings.stages, *[TrainingStage()] * len(stages)]
        scaled = [
            stage.model_copy(update={"steps": max(round(budget / tokens), 1)})
            for stage, budget, (_, tokens) in zip(given, wanted, stages, strict=False)
        ]
        equal.append(variant._replace(settings=variant.settings.model_copy(update={"stages": scaled})))
    return equal


def _stages(output: str, settings: TrainSettings) -> list[tuple[int, float]]:
    """Each one's steps, and its tokens a step. Packs are never quite full, so the first few are really made."""
    plan, encoder = _fitted(output, settings)
    return [(stage.steps, _tokens_a_step(plan, number, encoder, settings)) for number, stage in enumerate(plan.stages)]


def _tokens_a_step(plan: Plan, stage: int, encoder: Encoder, settings: TrainSettings) -> float:
    lane = Lane(plan, stage, 0, encoder)
    if plan.stages[stage].method == "grpo":  # how long the replies will be cannot be known
        prompts, grpo = lane.next_samples(_PACKS_TO_TELL)[0], settings.grpo
        return grpo.problems * grpo.samples * fmean(len(prompt.tokens) for prompt in prompts)
    return plan.lanes * fmean(sum(len(one.tokens) for one in lane.next_pack()[0]) for _ in range(_PACKS_TO_TELL))
