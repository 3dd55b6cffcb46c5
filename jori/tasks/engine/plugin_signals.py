"""The last stages of every recipe: signals, a plugin's or the recipe's, judge `kept`, and what stays may be rewritten.

The recipe's own version stays as the base, and the filtered one is derived from it. So adding, changing or removing a
signal repeats none of the recipe's work.
"""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import choose_roles, identity
from jori.schemas.manifest import Manifest, Stage, StoredRule
from jori.schemas.models import Role
from jori.schemas.tables import VERDICT
from jori.tasks.data.image_hashes import recorded_hash
from jori.tasks.engine import publish
from jori.tasks.engine.kept import TableFiles, read_table, slots_of, without_rejected
from jori.tasks.engine.lookup import read_row_range, row_count
from jori.tasks.engine.per_sample import as_number
from jori.tasks.engine.plugins import Signal, plugin_signals_of, with_default_bounds
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.rules import (
    ONLY_UNIT,
    PLUGIN_STAGE,
    REWRITE_STAGE,
    Reasons,
    Rule,
    apply_rules,
    count_reasons,
    funnel,
    with_verdicts,
)
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import Images, Sample, messages_of_row, text_of_row
from jori.tasks.engine.shards import with_columns
from jori.tasks.engine.tables import FileSlot, Written, join_written, write_tables
from jori.tasks.engine.usage import estimate, usage
from jori.tasks.engine.user_steps import Computed, Outcome, SampleGroup, UserStep, run_user_steps

REVISION = 1  # of the samples that signals are given, and of the tables that are derived
ORIGINAL = "original_messages"
_NOT_METADATA = ("id", "texts", "messages", "chosen", "images", "url", "metadata")


class PluginSignals(NamedTuple):
    steps: list[UserStep]
    rules: list[Rule]
    roles: dict[str, Role]
    rewrite: UserStep | None


def plan_signals(recipe: Recipe) -> PluginSignals:
    """Refuses whatever is wrong with the plugins or their settings."""
    settings, roles = with_default_bounds(recipe.settings), dict[str, Role]()

    def with_its_models(step: UserStep) -> UserStep:
        for role in step.roles:
            if not isinstance(getattr(settings.models, role, None), Role) or role == "default":
                raise UserError(f"The signal {step.name} asks the role {role}, which {recipe.name} lacks.")
        roles.update(choose_roles(settings.models, step.roles))
        models = [(identity(roles[role]), settings.models.retry_key) for role in step.roles]
        return step._replace(key=fingerprint(REVISION, step.name, step.key, models))

    steps = list(map(with_its_models, [*recipe.signals(), *map(_as_step, plugin_signals_of(settings))]))
    taken = {*VERDICT.names, "images", "unit", *recipe.tables["signals"].schema.names}
    taken |= {rule.signal for rule in recipe.rules()}
    rules = []
    for name, description in (signal for step in steps for signal in step.signals.items()):
        if name in taken:
            raise UserError(f"The signal {name} has the name of a column of {recipe.name}. Rename it.")
        for bound, threshold in settings.signals[name].items():
            rules.append(Rule(f"{PLUGIN_STAGE}.{name}.{bound}", name, name, threshold, description))
    rewrite = recipe.rewrite()
    return PluginSignals(steps, rules, roles, rewrite and with_its_models(rewrite))


def _as_step(signal: Signal) -> UserStep:
    spec, described = signal.spec, {signal.name: inspect.cleandoc(signal.function.__doc__ or "")}
    key = fingerprint(signal.source, spec.revision)
    step = UserStep(signal.name, key, signal.function, as_number, spec.batch, gpu=spec.gpu, signals=described)
    if step.is_async and (spec.batch or spec.gpu):
        raise UserError(f"The signal {signal.name} is async, so it takes one sample, and neither batch nor gpu.")
    return step._replace(roles=[spec.role]) if step.is_async else step


def check_signals(run: Run) -> None:
    """Before any engine starts. If the version had these steps already, stored replies may do."""
    roles = plan_signals(run.recipe).roles
    later = run.settings.model_dump(mode="json", include={*run.settings.AFTER_KEPT} - {"signals"})
    if roles and not (run.head and later.items() <= run.head.manifest.settings.items()):
        from jori.tasks.engine.models import check_servers

        check_servers(run, roles)


def apply_signals(run: Run, plan: PluginSignals, base: Manifest) -> Manifest:
    keys = [step.key for step in filter(None, [*plan.steps, plan.rewrite])]
    version = fingerprint(base.version, keys, [rule[:4] for rule in plan.rules])[: versions.ID_LENGTH]
    if made := versions.finished(run.output, version):
        return made
    lineage = versions.read_lineage(run.output, base.version)
    assert lineage
    run.lineage = lineage
    slots, files = slots_of(run, version, lineage.files)
    paths = [f"{run.output}/{tables['kept'][0]}" if "kept" in tables else "" for tables in files]
    counts = storage.overlapped(run.output, lambda path: row_count(path) if path else 0, paths)
    groups = [
        SampleGroup(slot.name, count, partial(_load_samples, run.output, path))
        for slot, path, count in zip(slots, paths, counts, strict=True)
    ]
    computed, fresh = run_user_steps(run, plan.steps, plan.roles, groups)
    run.work.signals = {step.name: fresh[step.name] for step in plan.steps}
    if plan.rewrite:
        staying = [
            group._replace(load=partial(_passing_samples, group.load, plan.steps, plan.rules, signals))
            for group, signals in zip(groups, computed, strict=True)
        ]
        for signals, rewritten in zip(
            computed, run_user_steps(run, [plan.rewrite], plan.roles, staying)[0], strict=True
        ):
            signals.parts.extend(rewritten.parts)
            signals.entries.extend(rewritten.entries)
    write = partial(_write_files, run.recipe, plan)
    parts = run.runner.map("write", write, slots, files, computed)
    specs = {name: spec._replace(traits=base.tables[name].traits) for name, spec in run.recipe.tables.items()}
    written = join_written(run.output, version, parts, specs)

    manifest = _derived_manifest(run, plan, base, version, written)
    manifest.plugin_key = fingerprint(base.plugin_key, keys)
    from jori.tasks.engine.report.page import write_report

    write_report(run, manifest, run.recipe.report(run, manifest))
    changed = {"base": base.version, "files": written.files, "entries": [*lineage.entries, *written.entries]}
    versions.seal(run.output, manifest, lineage.model_copy(update=changed))
    return manifest


def _derived_manifest(run: Run, plan: PluginSignals, base: Manifest, version: str, written: Written) -> Manifest:
    names = [PLUGIN_STAGE] * bool(plan.steps) + [REWRITE_STAGE] * bool(plan.rewrite)
    stages = [*base.stages, *later_stages(names, base.stages, base.tables["kept"].rows, written.reasons[ONLY_UNIT])]
    manifest = publish.new_manifest(run, version, stages, written.tables)
    manifest.rules = [*(base.rules or ()), *(StoredRule(**rule._asdict()) for rule in plan.rules)]
    used = usage(written.bill, plan.roles)
    manifest.usage, manifest.gates, manifest.estimate = [*base.usage, *used], base.gates, base.estimate
    if base.estimate:
        whole = base.estimate.records
        further = estimate(whole, used, lambda _: whole / base.stages[0].entered).usage
        manifest.estimate = base.estimate.model_copy(update={"usage": [*base.estimate.usage, *further]})
    run.warnings += [warning for warning in base.warnings if warning not in run.warnings]
    return publish.with_signal_bounds(manifest)


def later_stages(names: Sequence[str], earlier: Sequence[Stage], rows: int, reasons: Reasons) -> list[Stage]:
    """`kept` may hold more than the last stage lets through, as when twins join their originals."""
    unit = earlier[-1].unit if earlier[-1].entered - earlier[-1].rejected == rows else "kept rows"
    rejected = Counter({verdict: count for verdict, count in reasons.items() if verdict[0] in names})
    return funnel(dict.fromkeys(names, unit), {unit: rejected + Counter({(None, None): rows - rejected.total()})})


def _load_samples(output: str, path: str, start: int, stop: int) -> Iterator[Sample]:
    for row in read_row_range(path, start, stop):
        locations = list(filter(None, row["images"]))
        hashes = [recorded_hash(path, location) or location for location in locations]
        images = Images([storage.resolve(output, location) for location in locations], hashes)
        metadata = {name: value for name, value in row.items() if name not in _NOT_METADATA and value is not None}
        metadata.pop("image_info", None)
        if row.get("metadata"):
            metadata |= orjson.loads(row["metadata"])
        yield Sample(row["id"], text_of_row(row), messages_of_row(row), images, row.get("url"), metadata)


def _passing_samples(
    load: Callable[[int, int], Iterable[Sample]],
    steps: Sequence[UserStep],
    rules: Sequence[Rule],
    computed: Computed,
    start: int,
    stop: int,
) -> Iterator[Sample]:
    samples = list(load(start, stop))
    undecided = pa.Table.from_pylist([{"id": sample.id} for sample in samples], VERDICT)
    stages = apply_rules(_with_signals(undecided, steps, computed, Counter()), rules)["stage"]
    return itertools.compress(samples, stages.is_null().to_pylist())


def _write_files(recipe: Recipe, plan: PluginSignals, slot: FileSlot, files: TableFiles, computed: Computed) -> Written:
    read = partial(read_table, recipe, slot.output, files)
    bill = Counter[str]()
    signals = apply_rules(_with_signals(read("signals"), plan.steps, computed, bill), plan.rules)
    tables = {}
    if plan.rewrite:
        outcomes = computed.outcomes(plan.rewrite.name)
        signals = _with_failures(signals, REWRITE_STAGE, "", outcomes, bill)
        tables["kept"] = _rewritten(read("kept"), outcomes)
    tables["signals"] = signals
    tables = without_rejected(recipe, slot.output, files, tables, [PLUGIN_STAGE, REWRITE_STAGE])

    written = write_tables(slot, tables, bill, computed.entries)
    written.reasons = count_reasons(signals.select(["stage", "reason"]))
    for table in files.keys() - tables.keys():
        file, digest = files[table]
        slot.record(written, table, row_count(f"{slot.output}/{file}"), digest.rpartition("-")[2])
        storage.link(f"{slot.output}/{file}", f"{slot.output}/{slot.file(table)}")
    return written


def _with_signals(signals: pa.Table, steps: Sequence[UserStep], computed: Computed, bill: Counter[str]) -> pa.Table:
    """Adds a column per signal."""
    ids = signals["id"].to_pylist()
    for step in steps:
        outcomes = computed.outcomes(step.name)
        values = [found and found.value for found in map(outcomes.get, ids)]
        for name in step.signals:
            column = [value.get(name) if isinstance(value, dict) else value for value in values]
            signals = with_columns(signals, **{name: pa.array(column, pa.float64())})
        signals = _with_failures(signals, PLUGIN_STAGE, f"{step.name}: ", outcomes, bill)
    return signals


def _with_failures(
    signals: pa.Table, stage: str, prefix: str, outcomes: Mapping[str, Outcome], bill: Counter[str]
) -> pa.Table:
    """Rejects the rows that a step gave no value for, with its reason. Adds what the step cost to `bill`."""
    for outcome in outcomes.values():
        bill.update(outcome.bill or ())
    failed = {id: outcome for id, outcome in outcomes.items() if outcome.reason}
    found = pc.index_in(signals["id"], pa.array(list(failed), pa.string()))
    reasons = pa.array([outcome.reason for outcome in failed.values()], pa.string())
    details = pa.array([f"{prefix}{outcome.detail or ''}".strip(": ") for outcome in failed.values()], pa.string())
    verdicts = {"stage": stage, "reason": reasons.take(found), "detail": details.take(found)}
    return with_verdicts(signals, np.array(pc.and_(found.is_valid(), signals["stage"].is_null())), verdicts)


def _rewritten(kept: pa.Table, outcomes: Mapping[str, Outcome]) -> pa.Table:
    """`original_messages` is null in a row that has never been rewritten."""
    old = kept["messages"].combine_chunks()
    new = pa.array([found and found.value for found in map(outcomes.get, kept["id"].to_pylist())], old.type)
    earlier = kept[ORIGINAL].combine_chunks() if ORIGINAL in kept.column_names else pa.nulls(len(kept), old.type)
    original = pc.if_else(pc.and_(new.is_valid(), earlier.is_null()), old, earlier)
    return with_columns(kept, messages=pc.if_else(new.is_valid(), new, old), **{ORIGINAL: original})
