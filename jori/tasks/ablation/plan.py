"""Plans an ablation: its variants, with one pack length and equal tokens, and how each is scored."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from jori.infra import storage, versions
from jori.infra.errors import UserError, within
from jori.infra.hashing import fingerprint
from jori.infra.settings import is_section, overridden
from jori.schemas.ablation import AblationSettings
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.pipeline import Step
from jori.schemas.train import TrainingStage, TrainSettings
from jori.tasks.ablation.changes import CURATE, changed_steps, is_step_section, split_changes
from jori.tasks.evaluation.sources import output_layouts
from jori.tasks.pipeline.comparison import evaluating_base_model, held_out_seed, on_held_out_rows
from jori.tasks.pipeline.steps import Schemas
from jori.tasks.pipeline.subflows import evaluating
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.fitting import fit_to_data
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.data.plan import DEFAULT_LENGTH, Plan, plan_data
from jori.tasks.training.job import Job
from jori.tasks.training.models import resolve_model
from jori.tasks.training.preparation import plan_job
from jori.tasks.training.reuse import finished_job

START, _BASE = "start", "base"
_MAX_VARIANTS = 256
_Named = tuple[str, dict[str, Any]]


class Variant(NamedTuple):
    name: str
    settings: TrainSettings
    folder_suffix: str = ""
    steps: Mapping[str, Step] = {}  # those of `curate` that it changes
    own_exclude: frozenset[str] = frozenset()  # the steps for which it names exclude.benchmarks

    def seeded(self, ablation: AblationSettings, seed: int) -> TrainSettings:
        return self.settings.model_copy(update={"seed": seed}) if ablation.seeds else self.settings

    def output(self, output: str, seed: int, flow: str) -> str:
        plain = re.sub("[^0-9a-z]+", "-", self.name.lower()).strip("-")[:60]
        folder = plain if plain == self.name else f"{plain}-{fingerprint(self.name)[:6]}".lstrip("-")
        return f"{output}/runs/{folder}/seed-{seed}/{flow}{self.folder_suffix}"


def list_variants(source: str | None, settings: AblationSettings, schemas: Schemas) -> list[Variant]:
    """The first variant is the baseline."""
    source = None if settings.curate else source  # which is then the steps' source
    base = settings.train.model_dump(mode="json")
    base["workers"] = settings.train.workers or settings.workers
    if source and settings.train.mixture:
        raise UserError("Both --source and train.mixture name the base run's data. Leave out one of them.")
    base["mixture"] = [{"source": source}] if source else base["mixture"]
    # All hold out the same rows, whatever their seed.
    base["held_out"]["seed"] = held_out_seed(settings.train)
    if START in settings.variants:
        raise UserError(f"`{START}` names the model before training. Give that variant another name.")

    axes = list(_axes(settings.grid, lambda name: _is_section(name, settings, schemas)))
    if math.prod(map(len, axes)) * max(len(settings.variants), 1) > _MAX_VARIANTS:
        raise UserError(f"An ablation may have {_MAX_VARIANTS} variants. Make the grid smaller.")
    variants = []
    for parts in itertools.product(*[list(settings.variants.items())] * bool(settings.variants), *axes):
        name = ", ".join(name for name, _ in parts)
        with within(f"the variant {name}"):
            training, curation = split_changes([layer for _, layer in parts], settings.curate)
            steps, own_exclude = changed_steps(settings.curate, curation, schemas)
            variants.append(Variant(name, overridden(TrainSettings, base, training), "", steps, own_exclude))
    whole = TrainSettings.model_validate(base)
    spelled_out = whole.model_copy(update={"max_length": whole.max_length or DEFAULT_LENGTH})
    unchanged = (variant for variant in variants if variant.name and not variant.steps)
    same = next((variant for variant in unchanged if variant.settings in (whole, spelled_out)), None)
    has_data = settings.curate or whole.mixture or (whole.stages and all(stage.mixture for stage in whole.stages))
    first = [same or Variant(_BASE, whole)] if has_data else []
    variants = [*first, *(variant for variant in variants if variant is not same and variant.name)]
    if len(variants) < 2:
        raise UserError("An ablation needs two runs to compare. Set `variants` or `grid`, and the base run's data.")
    if len({variant.name for variant in variants}) < len(variants):
        raise UserError(f"Two variants have one name. The base run's is `{_BASE}`.")
    if len(settings.all_seeds) > 1 and any(variant.settings.seed != whole.seed for variant in variants):
        raise UserError("A variant sets `seed`, which `seeds` would replace.")
    held_out = whole.held_out.share, whole.held_out.seed
    for name, train, *_ in variants:
        if (train.held_out.share, train.held_out.seed) != held_out:
            raise UserError(
                f"The variant {name} changes held_out.share or held_out.seed. All must hold out the same rows."
            )
    refuse_loss_on_training_data(settings, variants)
    return variants


def refuse_loss_on_training_data(settings: AblationSettings, variants: Sequence[Variant]) -> None:
    if settings.train.held_out.share:
        return
    mixtures = [variant.settings.mixture for variant in variants]
    mixtures += [stage.mixture or [] for variant in variants for stage in variant.settings.stages]
    trained = {storage.absolute(ingredient.source) for mixture in mixtures for ingredient in mixture}
    for benchmark in settings.evaluate.benchmarks:
        source = storage.absolute(benchmark.source)
        manifest = versions.manifest_if_output(source) if source in trained else None
        if manifest and "loss" in (benchmark.layout, *output_layouts(manifest)[:1]):
            raise UserError(
                f"With train.held_out.share=0 no row of {source} is held out, so it has no loss to score. "
                "Raise that share, or score other data."
            )


def _is_section(name: str, settings: AblationSettings, schemas: Schemas) -> bool:
    is_curation = name.partition(".")[0] == CURATE
    return is_step_section(name, settings.curate, schemas) if is_curation else is_section(TrainSettings, name)


def _axes(grid: Mapping[str, Any], has_parts: Callable[[str], bool], prefix: str = "") -> Iterator[list[_Named]]:
    for key, values in grid.items():
        name = prefix + key
        if isinstance(values, Mapping) and has_parts(name):
            yield from _axes(values, has_parts, f"{name}.")
        elif values and isinstance(values, Mapping):
            yield [(label, {name: value}) for label, value in values.items()]
        elif values and isinstance(values, list):
            short = re.sub(rf"^{CURATE}\.([^.]+)\.(settings\.)?", r"\1.", name)
            yield [
                (f"{short}={json.dumps(value, ensure_ascii=False).strip(chr(34))}", {name: value}) for value in values
            ]
        else:
            raise UserError(f"grid.{name} must list its values, or give them by name.")


def _scoring(settings: AblationSettings) -> EvaluateSettings:
    scoring = on_held_out_rows(settings.evaluate, settings.train)
    return scoring.model_copy(update={"workers": scoring.workers or settings.workers})


def evaluation(settings: AblationSettings, model: str) -> EvaluateSettings:
    return evaluating(_scoring(settings), model)


def start_evaluation(
    output: str, settings: AblationSettings, variants: Sequence[Variant]
) -> tuple[str, EvaluateSettings]:
    """The OUTPUT and settings for the model before training, which is shown images as large as it will be after."""
    return f"{output}/runs/{START}", evaluating_base_model(_scoring(settings), variants[0].settings)


_SAMPLED_PACKS = 64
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
        released = equalised(DEFAULT_LENGTH)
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
        totals = [steps * tokens for steps, tokens in stages]
        wanted = budgets if len(totals) == len(budgets) else [total * sum(budgets) / sum(totals) for total in totals]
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
    return [
        (stage.steps, _tokens_per_step(plan, number, encoder, settings)) for number, stage in enumerate(plan.stages)
    ]


def _tokens_per_step(plan: Plan, stage: int, encoder: Encoder, settings: TrainSettings) -> float:
    lane = Packer(plan, stage, 0, encoder)
    if plan.stages[stage].method == "grpo":  # how long the replies will be cannot be known
        prompts, grpo = lane.next_samples(_SAMPLED_PACKS)[0], settings.grpo
        return grpo.problems * grpo.samples * fmean(len(prompt.tokens) for prompt in prompts)
    return plan.lanes * fmean(sum(len(sample.tokens) for sample in lane.next_pack()[0]) for _ in range(_SAMPLED_PACKS))
