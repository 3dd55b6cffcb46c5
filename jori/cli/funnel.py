"""What a curation flow kept, or would keep."""

import shlex
from collections import Counter
from collections.abc import Sequence

from jori.cli.terminal import print_table, table
from jori.schemas.manifest import Manifest, Stage, Usage

_REASONS_SHOWN = 2


def kept(stages: Sequence[Stage]) -> int:
    return stages[-1].entered - stages[-1].rejected


def total(stages: Sequence[Stage]) -> str:
    """Of what the last stage counts."""
    first = next(stage for stage in stages if stage.unit == stages[-1].unit)
    return f"{first.entered:,} {first.unit}"


def print_funnel(output: str, manifest: Manifest) -> None:
    funnel = table("stage", " in", " rejected", "mostly for")
    for stage in manifest.stages:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in list(stage.reasons.items())[:_REASONS_SHOWN])
        funnel.add_row(_stage_name(stage, manifest.stages), f"{stage.entered:,}", f"{stage.rejected:,}", reasons)
    print_table(funnel)
    rows = manifest.tables["kept"].rows  # more than the last stage keeps, where twins join their originals
    in_all = f" ({rows:,} rows in all)" * (rows != kept(manifest.stages))
    print(
        f"\nKept {kept(manifest.stages):,} of {total(manifest.stages)}{in_all} in version {manifest.version}; "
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
    rows = [(one.calls, one.input_tokens, one.output_tokens) for one in usage]
    for one, numbers in zip(usage, rows, strict=True):
        counts.add_row(one.role, one.purpose, *(f"{number:,}" for number in numbers))
    counts.add_row("all", "", *(f"{sum(column):,}" for column in zip(*rows, strict=True)))
    print(f"\n{heading}")
    print_table(counts)
