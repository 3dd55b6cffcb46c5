"""Prints a version by what it holds (data, a model, scores or other runs), a forecast, and what gc found."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from jori.cli.terminal import print_table, table
from jori.infra.escaping import printable
from jori.infra.plurals import agreeing, count_of
from jori.schemas.manifest import Ablation, Comparison, Evaluation, Manifest, Stage, Training, Usage

if TYPE_CHECKING:  # jori.torchrun prints through this module, on machines without the model client's packages
    from jori.tasks.engine.garbage import Sweep

_REASONS_SHOWN = 2


def kept(stages: Sequence[Stage]) -> int:
    return stages[-1].entered - stages[-1].rejected


def total(stages: Sequence[Stage]) -> str:
    """Of what the last stage counts."""
    first = next(stage for stage in stages if stage.unit == stages[-1].unit)
    return count_of(first.entered, first.unit)


def print_funnel(output: str, manifest: Manifest) -> None:
    funnel = table("stage", " in", " rejected", "mostly for")
    for stage in manifest.stages:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in list(stage.reasons.items())[:_REASONS_SHOWN])
        funnel.add_row(_stage_name(stage, manifest.stages), f"{stage.entered:,}", f"{stage.rejected:,}", reasons)
    print_table(funnel)
    rows = manifest.tables["kept"].rows  # more than the last stage keeps, where twins join their originals
    in_all = f" ({count_of(rows, 'rows')} in all)" * (rows != kept(manifest.stages))
    calls = manifest.work.model_calls
    print(
        f"\nKept {kept(manifest.stages):,} of {total(manifest.stages)}{in_all} in version {manifest.version}; "
        f"measured {manifest.work.measured:,}"
        + f"; made {count_of(calls, 'model calls')}" * bool(manifest.usage or calls)
        + "."
    )
    for gate in manifest.gates:
        print(gate.sentence)
    if manifest.usage:
        _print_usage("The replies behind this version:", manifest.usage)
    if manifest.estimate:
        whole = count_of(manifest.estimate.records, manifest.stages[0].unit)
        _print_usage(f"The whole source, {whole}, would take about:", manifest.estimate.usage)
    if waiting := manifest.stages[-1].reasons.get("awaiting_review"):
        items = f"{count_of(waiting, 'items')} {agreeing(waiting, 'awaits', 'await')}"
        print(f"{items} two reviewers: jori review {shlex.quote(output)}")
    print(f"Report: {output}/{manifest.report}")


def print_forecast(now: Sequence[Stage], then: Sequence[Stage], unknown: Sequence[str]) -> None:
    funnel = table("stage", " in", " would reject", " rejects now", "changes")
    for before, after in zip(now, then, strict=True):
        changes = Counter(after.reasons)
        changes.subtract(before.reasons)
        changed = ", ".join(f"{reason} {change:+,}" for reason, change in changes.items() if change)
        funnel.add_row(
            _stage_name(after, then), f"{after.entered:,}", f"{after.rejected:,}", f"{before.rejected:,}", changed
        )
    print_table(funnel)
    about = "up to about " if unknown else ""
    whole = total(then)
    print(f"\nWould keep {about}{kept(then):,} of {whole} ({kept(then) - kept(now):+,} on the current {kept(now):,}).")
    for sentence in unknown:
        print(sentence)


def _stage_name(stage: Stage, stages: Sequence[Stage]) -> str:
    return stage.name if len({other.unit for other in stages}) == 1 else f"{stage.name} ({stage.unit})"


def _print_usage(heading: str, usage: Sequence[Usage]) -> None:
    counts = table("role", "for", " calls", " input tokens", " output tokens")
    rows = [(line.calls, line.input_tokens, line.output_tokens) for line in usage]
    for line, numbers in zip(usage, rows, strict=True):
        counts.add_row(line.role, line.purpose, *(f"{number:,}" for number in numbers))
    counts.add_row("all", "", *(f"{sum(column):,}" for column in zip(*rows, strict=True)))
    print(f"\n{heading}")
    print_table(counts)


def print_sweep(sweep: "Sweep", deleted: bool) -> None:
    for item in sweep.garbage:
        size = decimal(sum(file.size for file in item.files))
        print(f"{'Removed' if deleted else 'Can remove'} {item.what}: {count_of(len(item.files), 'files')}, {size}")
    for sentence in sweep.spared:
        print(sentence)
    if not sweep.garbage:
        print("Nothing to remove.")
    elif not deleted:
        print("Nothing was removed; add --delete to do so.")


def print_version(output: str, manifest: Manifest) -> None:
    if manifest.parts:
        return _print_parts(output, manifest)
    if manifest.evaluation:
        return _print_evaluation(output, manifest, manifest.evaluation)
    if manifest.training:
        return _print_training(output, manifest, manifest.training)
    return print_funnel(output, manifest)


def _print_training(output: str, manifest: Manifest, training: Training) -> None:
    data = table("data", "table", "version", " rows")
    for dataset in training.datasets:
        data.add_row(
            dataset.source, dataset.table, dataset.version, "" if dataset.rows is None else f"{dataset.rows:,}"
        )
    print_table(data)
    print(
        f"\nTrained {training.base_model} into version {manifest.version}: "
        f"{count_of(manifest.tables['steps'].rows, 'steps')}, {count_of(kept(manifest.stages), 'samples')}, "
        f"{training.tokens:,} tokens."
    )
    if skipped := manifest.stages[0].reasons:
        print(f"Skipped samples: {', '.join(f'{reason} {count:,}' for reason, count in skipped.items())}.")
    held_out = (f"; the held-out {name} went from {a:.4f} to {b:.4f}" for name, (a, b) in training.held_out.items())
    print(f"The last step's loss was {training.loss:.4f}{''.join(held_out)}.")
    for what, path in (("Model", training.model), ("TensorBoard", training.tensorboard), ("Report", manifest.report)):
        if path:
            print(f"{what}: {output}/{path}")


def _print_scores(manifest: Manifest, evaluation: Evaluation) -> None:
    headings = (" before training", " after") if manifest.base_evaluation else (" value",)
    scores = table("benchmark", "group", "metric", *headings, " 95% interval", " items")
    for score in evaluation.scores:
        if score.group == "all" or score.metric != "unparsed":
            names = map(printable, (score.benchmark, score.group, score.metric))
            compared = [manifest.score_before_training(score), score] if manifest.base_evaluation else [score]
            values = (f"{shown.value:.3f}" if shown else "" for shown in compared)
            scores.add_row(*names, *values, score.interval, f"{score.items:,}")
    print_table(scores)
    print()


def _print_evaluation(output: str, manifest: Manifest, evaluation: Evaluation) -> None:
    _print_scores(manifest, evaluation)
    print(
        f"Scored {evaluation.model} on {total(manifest.stages)} in version {manifest.version}; "
        f"made {count_of(manifest.work.model_calls, 'model calls')}."
    )
    if unparsed := manifest.stages[0].reasons:
        print(f"Counted as wrong: {', '.join(f'{reason} {count:,}' for reason, count in unparsed.items())}.")
    print(*evaluation.notes, f"Report: {output}/{manifest.report}", sep="\n")


def _print_ablation(ablation: Ablation) -> None:
    scores = table(
        "benchmark", "metric", "variant", " value", f" against {printable(ablation.baseline)}", " 95% interval"
    )
    for (benchmark, metric), comparisons in _grouped(ablation.scores).items():
        for place, comparison in enumerate(comparisons):
            names = map(printable, (benchmark * (not place), metric * (not place), comparison.variant))
            difference = "" if comparison.difference is None else f"{comparison.difference:+.3f}"
            interval = (
                ""
                if comparison.difference_low is None
                else f"{comparison.difference_low:+.3f} to {comparison.difference_high:+.3f}"
            )
            scores.add_row(*names, f"{comparison.value:.3f}", difference, interval)
    print_table(scores)
    print()
    for verdict in ablation.verdicts:
        print(printable(f"{verdict.benchmark}, {verdict.metric}: {verdict.text}"), end="\n\n")


def _grouped(scores: Sequence[Comparison]) -> dict[tuple[str, str], list[Comparison]]:
    groups: dict[tuple[str, str], list[Comparison]] = {}
    for comparison in scores:
        groups.setdefault((comparison.benchmark, comparison.metric), []).append(comparison)
    return groups


def _print_parts(output: str, manifest: Manifest) -> None:
    if manifest.ablation:
        _print_ablation(manifest.ablation)
    if manifest.evaluation:
        _print_scores(manifest, manifest.evaluation)
    trainings = {part.name for part in manifest.parts if part.flow == "train"}  # which read more rows than they use
    totals = {
        stage.name: count_of(kept([stage]), stage.unit)
        if stage.name in trainings
        else f"{kept([stage]):,} of {total([stage])}"
        for stage in manifest.stages
        if not manifest.ablation
    }
    parts = table("run", "flow", "output", "version", *[" kept"] * bool(totals))
    for part in manifest.parts:
        parts.add_row(
            printable(part.name), part.flow, part.output, part.version, *filter(None, [totals.get(part.name)])
        )
    print_table(parts)
    print(
        f"\nVersion {manifest.version}; measured {manifest.work.measured:,}; "
        f"made {count_of(manifest.work.model_calls, 'model calls')}."
    )
    print(f"Report: {output}/{manifest.report}")


def print_replies(rows: Sequence[dict[str, Any]]) -> None:
    for row in rows:
        scores = ", ".join(f"{score['metric']} {score['sum']:g}/{score['weight']:g}" for score in row["scores"])
        for name, value in (row | {"scores": scores, "groups": ", ".join(row["groups"])}).items():
            if value not in (None, ""):
                print(f"{name}: {printable(value)}")
        print()
