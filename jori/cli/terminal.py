"""What commands print on stdout."""

import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from jori.schemas.manifest import Ablation, Comparison, Evaluation, Manifest, Stage, Training, Usage

if TYPE_CHECKING:
    from jori.tasks.garbage import Sweep

# Users' text is never read as markup.
out = Console(markup=False, highlight=False, emoji=False)
_REASONS_SHOWN = 2


def table(*headings: str) -> Table:
    """Headings that start with a space are those of numbers."""
    columns = [
        Column(heading.strip(), justify="right" if heading[:1] == " " else "left", overflow="fold")
        for heading in headings
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def kept(stages: Sequence[Stage]) -> int:
    return stages[-1].entered - stages[-1].rejected


def _total(stages: Sequence[Stage]) -> str:
    """Of what the last stage counts."""
    first = next(stage for stage in stages if stage.unit == stages[-1].unit)
    return f"{first.entered:,} {first.unit}"


def _stage_name(stage: Stage, stages: Sequence[Stage]) -> str:
    return stage.name if len({other.unit for other in stages}) == 1 else f"{stage.name} ({stage.unit})"


def _print_usage(heading: str, usage: Sequence[Usage]) -> None:
    counts = table("role", "for", " calls", " input tokens", " output tokens")
    rows = [(one.calls, one.input_tokens, one.output_tokens) for one in usage]
    for one, numbers in zip(usage, rows, strict=True):
        counts.add_row(one.role, one.purpose, *(f"{number:,}" for number in numbers))
    counts.add_row("all", "", *(f"{sum(column):,}" for column in zip(*rows, strict=True)))
    print(f"\n{heading}")
    out.print(counts)


def _print_training(output: str, manifest: Manifest, training: Training) -> None:
    data = table("data", "table", "version", " rows")
    for one in training.datasets:
        data.add_row(one.source, one.table, one.version, "" if one.rows is None else f"{one.rows:,}")
    out.print(data)
    print(
        f"\nTrained {training.base_model} into version {manifest.version}: {manifest.tables['steps'].rows:,} steps, "
        f"{kept(manifest.stages):,} samples, {training.tokens:,} tokens."
    )
    if skipped := manifest.stages[0].reasons:
        print(f"Skipped samples: {', '.join(f'{reason} {count:,}' for reason, count in skipped.items())}.")
    held_out = (f"; the held-out {name} went from {a:.4f} to {b:.4f}" for name, (a, b) in training.held_out.items())
    print(f"The last step's loss was {training.loss:.4f}{''.join(held_out)}.")
    for what, path in (("Model", training.model), ("TensorBoard", training.tensorboard), ("Report", manifest.report)):
        if path:
            print(f"{what}: {output}/{path}")


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)  # a terminal would obey these


def _print_scores(evaluation: Evaluation) -> None:
    scores = table("benchmark", "group", "metric", " value", " 95% interval", " items")
    for one in evaluation.scores:
        if one.group == "all" or one.metric != "unparsed":
            names = map(_printable, (one.benchmark, one.group, one.metric))
            scores.add_row(*names, f"{one.value:.3f}", one.interval, f"{one.items:,}")
    out.print(scores)
    print()


def _print_evaluation(output: str, manifest: Manifest, evaluation: Evaluation) -> None:
    _print_scores(evaluation)
    print(
        f"Scored {evaluation.model} on {_total(manifest.stages)} in version {manifest.version}; "
        f"made {manifest.work.model_calls:,} model calls."
    )
    if unparsed := manifest.stages[0].reasons:
        print(f"Counted as wrong: {', '.join(f'{reason} {count:,}' for reason, count in unparsed.items())}.")
    print(*evaluation.notes, f"Report: {output}/{manifest.report}", sep="\n")


def _print_ablation(ablation: Ablation) -> None:
    scores = table(
        "benchmark", "metric", "variant", " value", f" against {_printable(ablation.baseline)}", " 95% interval"
    )
    for (benchmark, metric), own in _grouped(ablation.scores).items():
        for place, one in enumerate(own):
            names = map(_printable, (benchmark * (not place), metric * (not place), one.variant))
            difference = "" if one.difference is None else f"{one.difference:+.3f}"
            interval = "" if one.difference_low is None else f"{one.difference_low:+.3f} to {one.difference_high:+.3f}"
            scores.add_row(*names, f"{one.value:.3f}", difference, interval)
    out.print(scores)
    print()


def _grouped(scores: Sequence[Comparison]) -> dict[tuple[str, str], list[Comparison]]:
    groups: dict[tuple[str, str], list[Comparison]] = {}
    for one in scores:
        groups.setdefault((one.benchmark, one.metric), []).append(one)
    return groups


def _print_parts(output: str, manifest: Manifest) -> None:
    if manifest.ablation:
        _print_ablation(manifest.ablation)
    if manifest.evaluation:
        _print_scores(manifest.evaluation)
    totals = {one.name: f"{kept([one]):,} of {_total([one])}" for one in manifest.stages if not manifest.ablation}
    parts = table("run", "flow", "output", "version", *[" kept"] * bool(totals))
    for one in manifest.parts:
        parts.add_row(_printable(one.name), one.flow, one.output, one.version, *filter(None, [totals.get(one.name)]))
    out.print(parts)
    print(
        f"\nVersion {manifest.version}; measured {manifest.work.measured:,}; "
        f"made {manifest.work.model_calls:,} model calls."
    )
    print(f"Report: {output}/{manifest.report}")


def print_replies(rows: Sequence[dict[str, Any]]) -> None:
    for row in rows:
        scores = ", ".join(f"{one['metric']} {one['sum']:g}/{one['weight']:g}" for one in row["scores"])
        for name, value in (row | {"scores": scores, "groups": ", ".join(row["groups"])}).items():
            if value not in (None, ""):
                print(f"{name}: {_printable(str(value))}")
        print()


def print_version(output: str, manifest: Manifest) -> None:
    if manifest.parts:
        return _print_parts(output, manifest)
    if manifest.evaluation:
        return _print_evaluation(output, manifest, manifest.evaluation)
    if manifest.training:
        return _print_training(output, manifest, manifest.training)
    funnel = table("stage", " in", " rejected", "mostly for")
    for stage in manifest.stages:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in list(stage.reasons.items())[:_REASONS_SHOWN])
        funnel.add_row(_stage_name(stage, manifest.stages), f"{stage.entered:,}", f"{stage.rejected:,}", reasons)
    out.print(funnel)
    print(
        f"\nKept {kept(manifest.stages):,} of {_total(manifest.stages)} in version {manifest.version}; "
        f"measured {manifest.work.measured:,}"
        + f"; made {manifest.work.model_calls:,} model calls" * bool(manifest.usage or manifest.work.model_calls)
        + "."
    )
    for gate in manifest.gates:
        print(gate.sentence)
    if manifest.usage:
        _print_usage("The replies behind this version:", manifest.usage)
    if manifest.estimate:
        whole = f"{manifest.estimate.records:,} {manifest.stages[0].unit}"
        _print_usage(f"The whole source, {whole}, would take about:", manifest.estimate.usage)
    if waiting := manifest.stages[-1].reasons.get("awaiting_review"):
        print(f"{waiting:,} items await two reviewers: jori review {shlex.quote(output)}")
    print(f"Report: {output}/{manifest.report}")


def print_forecast(now: Sequence[Stage], then: Sequence[Stage], unknown: Sequence[str]) -> None:
    funnel = table("stage", " in", " rejected", " now", "changes")
    for before, after in zip(now, then, strict=True):
        changes = Counter(after.reasons)
        changes.subtract(before.reasons)
        changed = ", ".join(f"{reason} {change:+,}" for reason, change in changes.items() if change)
        funnel.add_row(
            _stage_name(after, then), f"{after.entered:,}", f"{after.rejected:,}", f"{before.rejected:,}", changed
        )
    out.print(funnel)
    about = "up to about " if unknown else ""
    total = _total(then)
    print(f"\nWould keep {about}{kept(then):,} of {total} ({kept(then) - kept(now):+,} on the current {kept(now):,}).")
    for sentence in unknown:
        print(sentence)


def print_sweep(sweep: "Sweep", deleted: bool) -> None:
    for item in sweep.garbage:
        size = decimal(sum(file.size for file in item.files))
        print(f"{'Removed' if deleted else 'Can remove'} {item.what}: {len(item.files):,} files, {size}")
    for sentence in sweep.spared:
        print(sentence)
    if not sweep.garbage:
        print("Nothing to remove.")
    elif not deleted:
        print("Nothing was removed; add --delete to do so.")


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"jori: warning: {warning}", file=sys.stderr)


def print_json(value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    print(re.sub("[\x7f-\x9f]", lambda control: f"\\u{ord(control[0]):04x}", text))  # a terminal would obey these
