"""What a run trains on, fixed before any weights load."""

import functools
import itertools
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.manifest import Manifest, TableTraits
from jori.schemas.train import HeldOutSettings, Ingredient, Method, TrainingStage, TrainSettings
from jori.tasks.data.images.find import best_root
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data import datasets
from jori.tasks.training.data.content import conversations_of
from jori.tasks.training.data.datasets import Dataset, Row
from jori.tasks.training.data.images import clear_image_cache
from jori.tasks.training.data.split import Split

_KINDS = {"sft": ("documents", "conversations"), "dpo": ("preferences",), "grpo": ("problems",)}
_WHAT_IT_READS = {
    "sft": "answers or documents",
    "dpo": "preference pairs",
    "grpo": "problems whose answers can be checked",
}
_COUNTED_BYTES, _TRIED_ROWS = 32 << 20, 1000
DEFAULT_LENGTH = 4096
_PRESET_LENGTHS, _WHOLE_PDF_SHARE = (9216, 32_768), 0.3
_REPLAYED, _FEWEST_REPLAYED = 0.25, 1000


class MixtureEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    dataset: Dataset
    share: float  # those of a stage add up to 1
    context: str
    fraction: float


class PlannedStage(BaseModel):
    method: Method = "sft"
    steps: int
    max_length: int
    learning_rate: float
    ingredients: list[MixtureEntry]
    may_grow: bool = False  # no setting gave its max_length, so `fit_to_data` may raise it


class Plan(BaseModel):
    stages: list[PlannedStage]
    datasets: list[Dataset]
    seed: int
    lanes: int
    held_out: HeldOutSettings
    reply_tokens: int = 0  # the room that a prompt of GRPO must leave
    warnings: list[str] = []
    split_by: Literal["content", "path"] = "path"  # as in stored plans that do not say
    always_trained: list[int] = []
    knows_earlier_rows: bool = True  # those that the model had learned before
    image_stamps: str | None = None  # of the images of users' files

    @property
    def split(self) -> Split:
        seed = self.seed if self.held_out.seed is None else self.held_out.seed
        return Split(self.held_out.share, seed, self.split_by, frozenset(self.always_trained))


def plan_data(source: str | None, output: str, settings: TrainSettings) -> Plan:
    """The part of the plan that needs no tokenizer. `fit_to_data` finishes it."""
    clear_image_cache()
    warnings: list[str] = []
    # Read once, so that all tables of an OUTPUT are of one version.
    head_of = functools.cache(lambda folder: None if storage.stat(folder) else versions.read_head(folder))

    @functools.cache
    def dataset(method: Method, source: str, table: str | None, image_root: str | None, version: str | None) -> Dataset:
        if version:
            if not (head_of(source) and (manifest := versions.finished(source, version))):
                raise UserError(f"{source} has no version {version}.")
            return _table(method, source, table, manifest, warnings)
        if head := head_of(source):
            return _table(method, source, table, head.manifest, warnings)
        return _users_files(method, source, image_root, output, warnings)

    def planned(method: Method, mixture: list[Ingredient]) -> list[MixtureEntry]:
        if not mixture:
            raise UserError("There is no data to train on. Give --source, or set `mixture`.")
        datasets = [
            dataset(method, storage.absolute(entry.source), entry.table, entry.image_root, entry.version)
            for entry in mixture
        ]
        return _scaled(list(map(_ingredient, mixture, datasets)), 1)

    mixture, given = _whole_runs_mixture(source, settings), settings.stages or [TrainingStage()]
    if settings.preset:
        if any((stage.method or settings.method) != "sft" for stage in given):
            raise UserError("preset=long-context is for method=sft.")
        if len(given) > len(_PRESET_LENGTHS) or any(stage.mixture for stage in given):
            raise UserError("With preset=long-context, `stages` may only set the steps, length and rate of two stages.")
        given = [*given, TrainingStage()][: len(_PRESET_LENGTHS)]
        lengths: list[int | None] = list(_PRESET_LENGTHS)
        mixtures = _long_context(planned("sft", mixture))
    else:
        lengths = [settings.max_length] * len(given)
        mixtures = [planned(stage.method or settings.method, stage.mixture or mixture) for stage in given]
    stages = [
        PlannedStage(
            method=stage.method or settings.method,
            steps=stage.steps or settings.steps,
            max_length=stage.max_length or length or DEFAULT_LENGTH,
            learning_rate=stage.learning_rate or settings.optimiser.learning_rate,
            ingredients=ingredients,
            may_grow=not (stage.max_length or length),
        )
        for stage, length, ingredients in zip(given, lengths, mixtures, strict=True)
    ]
    _check_grpo(stages, settings)
    return Plan(
        stages=stages,
        datasets=list(dict.fromkeys(ingredient.dataset for stage in stages for ingredient in stage.ingredients)),
        seed=settings.seed,
        lanes=settings.packs_a_step,
        held_out=settings.held_out,
        reply_tokens=settings.grpo.max_tokens,
        warnings=list(dict.fromkeys(warnings)),
        split_by="content",
    )


def _check_grpo(stages: list[PlannedStage], settings: TrainSettings) -> None:
    grpo = settings.grpo
    for stage in (stage for stage in stages if stage.method == "grpo"):
        if grpo.max_tokens >= stage.max_length and not stage.may_grow:
            raise UserError(f"grpo.max_tokens leaves no room for a prompt in max_length={stage.max_length}.")
        if not grpo.rewards.correctness + grpo.rewards.format + grpo.rewards.click:
            raise UserError("With all of grpo.rewards at 0 there is nothing to learn from.")
        if grpo.beta and any(other.method != "grpo" for other in stages[: stages.index(stage)]):
            raise UserError(
                "grpo.beta would pull the weights back to `model`, undoing the stages before. Train those in a run "
                "of their own, and name its OUTPUT as the model."
            )


def _whole_runs_mixture(source: str | None, settings: TrainSettings) -> list[Ingredient]:
    if source is None:
        return settings.mixture
    source = storage.absolute(source)
    mixtures = [stage.mixture or settings.mixture for stage in settings.stages] or [settings.mixture]
    if all(mixtures) and source not in {storage.absolute(entry.source) for entry in itertools.chain(*mixtures)}:
        raise UserError(f"Both --source and `mixture` name the data. Add {source} to `mixture`, or leave out --source.")
    return settings.mixture or [Ingredient.model_validate({"source": source})]


def _ingredient(given: Ingredient, dataset: Dataset) -> MixtureEntry:
    if given.context == "document" and not dataset.has_pdf_questions:
        raise UserError(f"context=document is for the `kept` table of a pdf OUTPUT, and not for {dataset.name}.")
    return MixtureEntry(dataset=dataset, share=given.share, context=given.context, fraction=given.fraction)


def _scaled(ingredients: list[MixtureEntry], total: float) -> list[MixtureEntry]:
    factor = total / sum(ingredient.share for ingredient in ingredients)
    return [ingredient.model_copy(update={"share": ingredient.share * factor}) for ingredient in ingredients]


def _long_context(ingredients: list[MixtureEntry]) -> list[list[MixtureEntry]]:
    short = [ingredient.model_copy(update={"context": "chunk"}) for ingredient in ingredients]
    whole = [
        ingredient.model_copy(update={"context": "document"})
        for ingredient in short
        if ingredient.dataset.has_pdf_questions
    ]
    if not whole:
        raise UserError("preset=long-context needs the `kept` table of a pdf OUTPUT, in --source or in `mixture`.")

    def downsampled(ingredient: MixtureEntry) -> MixtureEntry:
        least = 0 if ingredient.dataset.rows is None else _FEWEST_REPLAYED / ingredient.dataset.rows
        return ingredient.model_copy(
            update={"fraction": min(ingredient.fraction, max(ingredient.fraction * _REPLAYED, least))}
        )

    return [short, _scaled(whole, _WHOLE_PDF_SHARE) + _scaled(list(map(downsampled, short)), 1 - _WHOLE_PDF_SHARE)]


def trainable_tables(method: str, tables: Mapping[str, TableTraits]) -> list[str]:
    """The names of those that the method can read. The first is the default."""
    names = [
        name
        for name, traits in tables.items()
        if not traits.test_only and (traits.kind in _KINDS[method] or (method == "grpo" and traits.verifiable))
    ]
    return sorted(names, key=lambda name: name != "kept")


def _table(method: Method, source: str, table: str | None, manifest: Manifest, warnings: list[str]) -> Dataset:
    trainable = trainable_tables(method, manifest.traits)
    if manifest.is_benchmark and (not trainable or (table in manifest.tables and manifest.traits[table].test_only)):
        raise UserError(f"{source} is a benchmark. Training on it would spoil its scores.")
    if not trainable:
        raise UserError(
            f"{source} is the output of `{manifest.flow}`, and holds no {_WHAT_IT_READS[method]} for {method}."
        )
    if (table := table or trainable[0]) not in trainable:
        raise UserError(f"{source} has no table `{table}` of {_WHAT_IT_READS[method]}. Use {' or '.join(trainable)}.")
    if not (listed := manifest.tables[table]).rows:
        raise UserError(f"The table `{table}` of {source} is empty.")
    if manifest.is_trial:
        warnings.append(f"{source} is a trial, made with limit={manifest.settings['limit']}.")
    first = storage.stat(f"{source}/{listed.files[0]}")
    columns = datasets.column_names(first) if first and listed.traits.documents_table else set()
    return Dataset(
        source=source,
        table=table,
        flow=manifest.flow,
        traits=listed.traits,
        version=manifest.version,
        rows=listed.rows,
        files=len(listed.files),
        image_root=source,
        chunk_rows=datasets.rows_per_chunk(first) if first else None,
        has_pdf_questions={"pages", "standalone"} <= columns,
    )


def image_references(method: Method, row: Row) -> list[str]:
    pictures = conversations_of(method, row)[0].images
    return [picture.source for picture in pictures if isinstance(picture.source, str)]


def _users_files(method: Method, source: str, image_root: str | None, output: str, warnings: list[str]) -> Dataset:
    output = storage.absolute(output)
    found = datasets.list_users_files(source, output)
    warnings += found.source([], []).warnings
    listed = found.files
    tried = [row for _, row in itertools.islice(datasets.all_rows(listed), _TRIED_ROWS)]
    if any(isinstance(row, dict) and row.get("review_key") for row in tried):
        raise UserError(f"{source} is the export of a benchmark. Training on it would spoil its scores.")
    references, problems = [], []
    for row in tried:
        try:
            references += image_references(method, row)
        except BadRow as problem:
            problems.append(problem.detail)
    if len(problems) == len(tried):
        wanted = "conversations" if method == "sft" else _WHAT_IT_READS[method]
        raise UserError(f"{source} does not hold {wanted}. {problems[0] if problems else 'It has no rows.'}")
    roots = [storage.absolute(image_root)] if image_root else [found.root, f"{found.root}/images"]
    root = best_root(roots, references)
    if references and not root:
        raise UserError(
            f"The images of {source}, such as {references[0][:200]}, are not under {roots[0]}. "
            "Set `image_root` in its entry of `mixture`."
        )
    return Dataset(
        source=source,
        rows=sum(1 for _ in datasets.all_rows(listed)) if sum(file.size for file in listed) <= _COUNTED_BYTES else None,
        files=len(listed),
        image_root=root or roots[0],
        stamps=datasets.stamps_of(found),
        left_out=output if output.startswith(f"{found.root}/") else "",
    )
