"""The last stage of every recipe: plugin signals judge the rows of `kept`.

The recipe's own version stays as the base, and the filtered one is derived from it. So adding, changing or removing a
plugin repeats none of the recipe's work.
"""

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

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
from jori.tasks.data.documents import BETWEEN_BLOCKS
from jori.tasks.data.image_hashes import recorded_hash
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine import publish
from jori.tasks.engine.lookup import read_columns, read_row_range, row_count
from jori.tasks.engine.per_sample import as_number, text_of_messages
from jori.tasks.engine.plugins import signals_of, with_default_bounds
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.rules import (
    ONLY_UNIT,
    PLUGIN_STAGE,
    Reasons,
    Rule,
    apply_rules,
    count_reasons,
    funnel,
    with_verdicts,
)
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import Images, Sample
from jori.tasks.engine.shards import with_columns
from jori.tasks.engine.tables import FileSlot, Written, file_slots, join_written, write_tables
from jori.tasks.engine.usage import estimate, usage
from jori.tasks.engine.user_steps import Computed, SampleGroup, UserStep, run_user_steps

REVISION = 1  # of the samples that signals are given, and of the tables that are derived
_NOT_METADATA = ("id", "texts", "messages", "images", "url", "metadata")


class PluginSignals(NamedTuple):
    steps: list[UserStep]
    rules: list[Rule]
    roles: dict[str, Role]


def plan_signals(recipe: Recipe) -> PluginSignals:
    """Refuses whatever is wrong with the plugins or their settings."""
    settings, plan = with_default_bounds(recipe.settings), PluginSignals([], [], {})
    taken = {*VERDICT.names, "images", "unit", *recipe.tables["signals"].schema.names}
    taken |= {rule.signal for rule in recipe.rules()}
    for signal in signals_of(settings.plugins, settings.signals):
        if signal.name in taken:
            raise UserError(f"The signal {signal.name} has the name of a column of {recipe.name}. Rename it.")
        spec, step = signal.spec, UserStep(signal.name, "", signal.function, as_number, signal.spec.batch)
        model = None
        if step.is_async:
            if spec.batch:
                raise UserError(f"The signal {signal.name} is async, so it takes one sample and no batch.")
            if not isinstance(getattr(settings.models, spec.role, None), Role) or spec.role == "default":
                raise UserError(f"The signal {signal.name} asks the role {spec.role}, which {recipe.name} lacks.")
            plan.roles.update(choose_roles(settings.models, [spec.role]))
            model, step = (identity(plan.roles[spec.role]), settings.models.retry_key), step._replace(roles=[spec.role])
        plan.steps.append(step._replace(key=fingerprint(REVISION, signal.name, signal.source, spec.revision, model)))
        name, description = signal.name, inspect.cleandoc(signal.function.__doc__ or "")
        for bound, threshold in settings.signals[name].items():
            plan.rules.append(Rule(f"{PLUGIN_STAGE}.{name}.{bound}", name, name, threshold, description))
    return plan


def check_signals(run: Run) -> None:
    """Before any engine starts. If the version had these plugins already, stored replies may do."""
    roles = plan_signals(run.recipe).roles
    if roles and not (run.head and run.head.manifest.settings.get("plugins") == run.settings.plugins):
        from jori.tasks.engine.models import check_servers

        check_servers(run, roles)


def apply_signals(run: Run, plan: PluginSignals, base: Manifest) -> Manifest:
    keys = [step.key for step in plan.steps]
    version = fingerprint(base.version, keys, [rule[:4] for rule in plan.rules])[: versions.ID_LENGTH]
    if made := versions.finished(run.output, version):
        return made
    lineage = versions.read_lineage(run.output, base.version)
    assert lineage
    # By the number of a file, and then by its table.
    files: dict[int, dict[str, tuple[str, str]]] = {}
    for digest, file in lineage.files.items():
        *_, table, name = file.split("/")
        files.setdefault(int(name.partition(".")[0]), {})[table] = file, digest
    names = [next(iter(files[n].values()))[1].partition("-")[0] if n in files else "" for n in range(max(files) + 1)]
    slots = [slot for slot in file_slots(run, version, names) if slot.number in files]

    paths = [f"{run.output}/{files[slot.number]['kept'][0]}" if "kept" in files[slot.number] else "" for slot in slots]
    counts = storage.overlapped(run.output, lambda path: row_count(path) if path else 0, paths)
    groups = [
        SampleGroup(slot.name, count, partial(_load_samples, run.output, path))
        for slot, path, count in zip(slots, paths, counts, strict=True)
    ]
    computed, fresh = run_user_steps(run, plan.steps, plan.roles, groups)
    run.work.signals = {step.name: fresh[step.name] for step in plan.steps}
    write = partial(_write_files, run.recipe, plan.rules)
    parts = run.runner.map("write", write, slots, [files[slot.number] for slot in slots], computed)
    written = join_written(run.output, version, parts, run.recipe.tables)

    manifest = _derived_manifest(run, plan, base, version, written)
    manifest.plugin_key = fingerprint(base.plugin_key, keys)
    from jori.tasks.engine.report.page import write_report

    write_report(run, manifest, run.recipe.report(run, manifest))
    changed = {"base": base.version, "files": written.files, "entries": [*lineage.entries, *written.entries]}
    versions.seal(run.output, manifest, lineage.model_copy(update=changed))
    return manifest


def _derived_manifest(run: Run, plan: PluginSignals, base: Manifest, version: str, written: Written) -> Manifest:
    stages = [*base.stages, plugin_stage(base.stages, base.tables["kept"].rows, written.reasons[ONLY_UNIT])]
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


def plugin_stage(earlier: Sequence[Stage], rows: int, reasons: Reasons) -> Stage:
    """`kept` may hold more than the last stage lets through, as when twins join their originals."""
    unit = earlier[-1].unit if earlier[-1].entered - earlier[-1].rejected == rows else "kept rows"
    rejected = Counter({verdict: count for verdict, count in reasons.items() if verdict[0] == PLUGIN_STAGE})
    return funnel({PLUGIN_STAGE: unit}, {unit: rejected + Counter({(None, None): rows - rejected.total()})})[0]


def _load_samples(output: str, path: str, start: int, stop: int) -> Iterator[Sample]:
    for row in read_row_range(path, start, stop):
        locations = list(filter(None, row["images"]))
        hashes = [recorded_hash(path, location) or location for location in locations]
        images = Images([storage.resolve(output, location) for location in locations], hashes)
        metadata = {name: value for name, value in row.items() if name not in _NOT_METADATA and value is not None}
        metadata.pop("image_info", None)
        if row.get("metadata"):
            metadata |= orjson.loads(row["metadata"])
        yield Sample(row["id"], _text_of(row), row.get("messages", []), images, row.get("url"), metadata)


def _text_of(row: Mapping[str, Any]) -> str:
    if "texts" in row:
        return BETWEEN_BLOCKS.join(filter(None, row["texts"]))
    return text_of_messages(row.get("messages", ()))


def _write_files(
    recipe: Recipe, rules: Sequence[Rule], slot: FileSlot, files: Mapping[str, tuple[str, str]], computed: Computed
) -> Written:
    """`files` has the base version's file of each table, with its digest."""

    def read(table: str) -> pa.Table:
        present = table in files
        return (
            read_columns(f"{slot.output}/{files[table][0]}") if present else recipe.tables[table].schema.empty_table()
        )

    signals, bill = _with_outcomes(read("signals"), rules, computed)
    signals = apply_rules(signals, rules)
    tables = {"signals": signals}
    if len(verdicts := signals.filter(pc.equal(signals["stage"], PLUGIN_STAGE))):
        kept = read("kept")
        is_rejected = pc.is_in(kept["id"], verdicts["id"].combine_chunks())
        gone = kept.filter(is_rejected)
        tables |= {"kept": kept.filter(pc.invert(is_rejected)), "rejected": _rejected(read("rejected"), signals, gone)}
        if type(recipe).drop_dependents is not Recipe.drop_dependents:
            tables = recipe.drop_dependents({name: read(name) for name in files.keys() - tables.keys()} | tables, gone)
        order = pc.sort_indices(pc.index_in(tables["rejected"]["id"], signals["id"].combine_chunks()))
        tables["rejected"] = tables["rejected"].take(order)

    written = write_tables(slot, tables, bill, computed.entries)
    written.reasons = count_reasons(signals.select(["stage", "reason"]))
    for table in files.keys() - tables.keys():
        file, digest = files[table]
        slot.record(written, table, row_count(f"{slot.output}/{file}"), digest.rpartition("-")[2])
        storage.link(f"{slot.output}/{file}", f"{slot.output}/{slot.file(table)}")
    return written


def _with_outcomes(signals: pa.Table, rules: Sequence[Rule], computed: Computed) -> tuple[pa.Table, Counter[str]]:
    """Adds a column per signal. A row that a signal could not be computed for is rejected with that reason."""
    ids, bill = signals["id"].to_pylist(), Counter[str]()
    for name in dict.fromkeys(rule.signal for rule in rules):
        by_id = computed.outcomes(name)
        outcomes = list(map(by_id.get, ids))
        for spent in filter(None, (outcome.bill for outcome in by_id.values())):
            bill.update(spent)
        signals = with_columns(signals, **{name: pa.array([found and found.value for found in outcomes], pa.float64())})
        reasons = pa.array([found and found.reason for found in outcomes], pa.string())
        if reasons.null_count < len(reasons):
            details = [f"{name}: {found.detail or ''}".strip(": ") if found else None for found in outcomes]
            verdicts = {"stage": PLUGIN_STAGE, "reason": reasons, "detail": pa.array(details, pa.string())}
            signals = with_verdicts(
                signals, np.array(pc.and_(reasons.is_valid(), signals["stage"].is_null())), verdicts
            )
    return signals, bill


def _rejected(earlier: pa.Table, signals: pa.Table, gone: pa.Table) -> pa.Table:
    """The earlier rejected rows and those that have just left `kept`."""
    all_ids = signals["id"].combine_chunks()
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in gone.to_batches(1024))
    excerpts = pa.array([default_excerpt([_text_of(row)]) for row in rows], pa.string())
    new = with_columns(signals.take(pc.index_in(gone["id"], all_ids)), excerpt=excerpts)
    new = new.select([name for name in earlier.column_names if name in new.column_names])
    return pa.concat_tables([earlier, new], promote_options="default")
