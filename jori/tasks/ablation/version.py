"""Sets the variants' scores side by side."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pyarrow as pa

from jori.infra import versions
from jori.infra.dotted import dotted
from jori.schemas.ablation import AblationSettings
from jori.schemas.manifest import Ablation, Comparison, Manifest, Stage
from jori.tasks.ablation.curation import Curated
from jori.tasks.ablation.plan import START, TOKEN_TOLERANCE
from jori.tasks.ablation.sweeps import find_sweeps, plot_sweeps
from jori.tasks.ablation.verdicts import give_verdicts
from jori.tasks.engine.publish import new_manifest, seal, version_id
from jori.tasks.engine.report.page import write_page
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import file_slots, write_tables
from jori.tasks.evaluation.compare import comparable_replies, estimate
from jori.tasks.pipeline.subflows import Done, take_over

_REVISION = 2  # of the intervals, the verdicts and the report
_KINDS = dict.fromkeys(("variant", "benchmark", "group", "metric"), pa.string())
_KINDS |= dict.fromkeys(("items", "tokens", "seeds"), pa.int64())
_SCORES = pa.schema((name, _KINDS.get(name, pa.float64())) for name in Comparison.model_fields)
_PAIRED = ("", "_low", "_high")


class Trial(NamedTuple):
    variant: str
    trained: Done
    scored: Done


def seal_ablation(run: Run[AblationSettings], curated: Curated, start: Done, trials: Sequence[Trial]) -> Manifest:
    parts = take_over(run, [*curated.runs, start, *(done for trial in trials for done in trial[1:])])
    by_variant = {
        name: [trial for trial in trials if trial.variant == curated.same_as.get(name, name)] for name in curated.steps
    }
    tokens = {name: round(fmean(_tokens(trial.trained[2]) for trial in group)) for name, group in by_variant.items()}
    first = trials[0].variant
    if run.settings.equal_tokens:
        run.warnings += [
            f"{name} was trained on {count:,} tokens, and {first} on {tokens[first]:,}."
            for name, count in tokens.items()
            if abs(count - tokens[first]) > TOKEN_TOLERANCE * tokens[first]
        ]
    if manifest := versions.finished(run.output, version := version_id(run, parts, _REVISION)):
        return manifest

    folders = [start[1], *(trial.scored[1] for trial in trials)]
    replies = dict(zip(folders, comparable_replies(folders), strict=True))
    scored = {START: [replies[start[1]]]}
    scored |= {name: [replies[trial.scored[1]] for trial in group] for name, group in by_variant.items()}
    rows = []
    for name, runs in scored.items():
        against_first = estimate(runs, [] if curated.same_as.get(name, name) in (START, first) else scored[first], 0)
        against_start = estimate(runs, [] if name == START else scored[START], 0)
        for row, other in zip(against_first, against_start, strict=True):
            gains = {f"gain{end}": other[f"difference{end}"] for end in _PAIRED}
            rows.append(Comparison(variant=name, tokens=tokens.get(name, 0), seeds=len(runs), **row, **gains))
    table = pa.Table.from_pylist([row.model_dump() for row in rows], _SCORES)
    written = write_tables(file_slots(run, version, ["all"])[0], {"scores": table})
    manifest = new_manifest(
        run, version, [Stage(name="train", unit="runs", entered=len(trials), rejected=0, reasons={})], written.tables
    )
    totals = [row for row in rows if row.group == "all"]
    verdicts = give_verdicts(totals, scored, curated.same_as)
    manifest.parts = parts
    manifest.ablation = Ablation(
        baseline=first, scores=totals, verdicts=verdicts, kept=curated.kept, same_as=curated.same_as
    )
    settings = dotted(run.settings.model_dump(mode="json"))
    write_page(
        run.output,
        manifest,
        Path(__file__).with_name("report.html.jinja"),
        settings=settings,
        rows=rows,
        plots=plot_sweeps(find_sweeps(curated.all_settings), manifest.ablation),
        rule_anchors={},
    )
    return seal(run, manifest, files=written.files)


def _tokens(trained: Manifest) -> int:
    return trained.training.tokens if trained.training else 0
