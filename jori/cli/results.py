"""A version, by what it holds: data, a model, scores, or other runs."""

from collections.abc import Sequence
from typing import Any

from jori.cli.funnel import kept, print_funnel, total
from jori.cli.terminal import print_table, table
from jori.infra.escaping import printable
from jori.schemas.manifest import Ablation, Comparison, Evaluation, Manifest, Training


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
    for one in training.datasets:
        data.add_row(one.source, one.table, one.version, "" if one.rows is None else f"{one.rows:,}")
    print_table(data)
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


def _print_scores(evaluation: Evaluation) -> None:
    scores = table("benchmark", "group", "metric", " value", " 95% interval", " items")
    for one in evaluation.scores:
        if one.group == "all" or one.metric != "unparsed":
            names = map(printable, (one.benchmark, one.group, one.metric))
            scores.add_row(*names, f"{one.value:.3f}", one.interval, f"{one.items:,}")
    print_table(scores)
    print()


def _print_evaluation(output: str, manifest: Manifest, evaluation: Evaluation) -> None:
    _print_scores(evaluation)
    print(
        f"Scored {evaluation.model} on {total(manifest.stages)} in version {manifest.version}; "
        f"made {manifest.work.model_calls:,} model calls."
    )
    if unparsed := manifest.stages[0].reasons:
        print(f"Counted as wrong: {', '.join(f'{reason} {count:,}' for reason, count in unparsed.items())}.")
    print(*evaluation.notes, f"Report: {output}/{manifest.report}", sep="\n")


def _print_ablation(ablation: Ablation) -> None:
    scores = table(
        "benchmark", "metric", "variant", " value", f" against {printable(ablation.baseline)}", " 95% interval"
    )
    for (benchmark, metric), own in _grouped(ablation.scores).items():
        for place, one in enumerate(own):
            names = map(printable, (benchmark * (not place), metric * (not place), one.variant))
            difference = "" if one.difference is None else f"{one.difference:+.3f}"
            interval = "" if one.difference_low is None else f"{one.difference_low:+.3f} to {one.difference_high:+.3f}"
            scores.add_row(*names, f"{one.value:.3f}", difference, interval)
    print_table(scores)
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
    totals = {one.name: f"{kept([one]):,} of {total([one])}" for one in manifest.stages if not manifest.ablation}
    parts = table("run", "flow", "output", "version", *[" kept"] * bool(totals))
    for one in manifest.parts:
        parts.add_row(printable(one.name), one.flow, one.output, one.version, *filter(None, [totals.get(one.name)]))
    print_table(parts)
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
                print(f"{name}: {printable(value)}")
        print()
