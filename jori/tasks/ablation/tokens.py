"""Makes variants comparable: one pack length, and the tokens of the first by their number of steps."""

from collections.abc import Sequence
from statistics import fmean

from jori.infra import versions
from jori.infra.settings import overridden
from jori.schemas.ablation import AblationSettings
from jori.schemas.train import TrainingStage, TrainSettings
from jori.tasks.ablation.plan import Variant
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.fitting import fit_to_data
from jori.tasks.training.data.lanes import Lane
from jori.tasks.training.data.plan import USUAL_LENGTH, Plan, plan_data
from jori.tasks.training.job import Job
from jori.tasks.training.models import resolve_model
from jori.tasks.training.preparation import plan_job
from jori.tasks.training.reuse import finished_job

_PACKS_TO_TELL = 64
TOKEN_TOLERANCE = 0.05


def comparable_variants(
    output: str, settings: AblationSettings, variants: Sequence[Variant]
) -> tuple[AblationSettings, list[Variant]]:
    """The settings to score by, and variants with one pack length, equal tokens and the same held-out rows."""

    def finished(variant: Variant, seed: int = settings.all_seeds[0]) -> Job | None:
        folder = variant.output(output, seed, "train")
        return (
            finished_job(plan_job(None, folder, variant.seeded(settings, seed))[0])
            if versions.read_head(folder)
            else None
        )

    def is_split_by_path(variant: Variant, seed: int = settings.all_seeds[0]) -> bool:
        job = finished(variant, seed)
        return job is not None and job.plan.split_by == "path"

    def with_earlier_steps(variant: Variant) -> Variant:
        """Steps are estimated from a sample of packs, which an upgrade can change. Finished trainings keep theirs."""
        head, stages = (
            versions.read_head(variant.output(output, settings.all_seeds[0], "train")),
            variant.settings.stages,
        )
        steps = [stage["steps"] for stage in head.manifest.settings["stages"]] if head else []
        if len(steps) != len(stages) or not all(
            before and stage.steps and abs(before - stage.steps) <= TOKEN_TOLERANCE * stage.steps
            for before, stage in zip(steps, stages, strict=True)
        ):
            return variant
        stages = [stage.model_copy(update={"steps": before}) for before, stage in zip(steps, stages, strict=True)]
        earlier = variant._replace(settings=variant.settings.model_copy(update={"stages": stages}))
        return earlier if earlier != variant and finished(earlier) else variant

    def equalised(length: int | None) -> list[Variant]:
        equal = with_equal_length(output, variants, length)
        if not settings.equal_tokens:
            return equal
        first, *others = with_equal_tokens(output, equal)
        return [first, *(map(with_earlier_steps, others) if finished(first) else others)]

    # The first release fitted no length, and held out other rows. Its trainings compare only with each other.
    if is_split_by_path(variants[0]):
        released = equalised(USUAL_LENGTH)
        if all(is_split_by_path(variant, seed) for variant in released for seed in settings.all_seeds):
            by_path = [{"evaluate.held_out.by": "path"}]
            return overridden(AblationSettings, settings.model_dump(exclude_unset=True), by_path), released
    return settings, [
        variant._replace(folder_suffix="-2") if is_split_by_path(variant) else variant for variant in equalised(None)
    ]


def with_equal_length(output: str, variants: Sequence[Variant], length: int | None = None) -> list[Variant]:
    """Where no setting gives max_length, all get the longest that any needs. Their batches would differ otherwise."""
    unset = [variant for variant in variants if variant.settings.max_length is None]
    lengths = [
        stage.max_length for variant in unset for stage in _fitted(output, variant.settings)[0].stages if stage.may_grow
    ]
    longest = {"max_length": length or max(lengths, default=None)}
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
