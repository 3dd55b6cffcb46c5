"""What the flows that run other flows share. Each of those has an OUTPUT of its own, and decides what to redo."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jori.infra import storage
from jori.infra.errors import UserError, advising_below
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import Manifest, Part, Work
from jori.schemas.models import EMBEDDED, VLLM
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.run import Run

Done = tuple[str, str, Manifest]  # a name, an OUTPUT, and what its run gave


def no_files(source: str, output: str, settings: Any) -> Source:
    return Source(source and storage.absolute(source), "", [])


def evaluating(settings: EvaluateSettings, model: str, **fields: Any) -> EvaluateSettings:
    """The evaluation settings, pointed at this model."""
    role = settings.models.default
    if role.name or role.url not in (None, EMBEDDED, VLLM):
        raise UserError(
            "The model to score is the one that is trained, so evaluate's url may only be embedded or vllm."
        )
    models = settings.models.model_copy(update={"default": role.model_copy(update={"name": model, **fields})})
    return settings.model_copy(update={"models": models})


def _summed(counts: Sequence[dict[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for some in counts:
        total.update(some)
    return dict(total)


def take_over(run: Run, done: Sequence[Done]) -> list[Part]:
    """Adds the subflows' work and warnings to the run's, and lists them as its parts."""
    run.work = Work(
        measured=sum(manifest.work.measured for *_, manifest in done),
        model_calls=sum(manifest.work.model_calls for *_, manifest in done),
        signals=_summed([manifest.work.signals for *_, manifest in done]),
    )
    for name, _, manifest in done:
        step = name.partition(",")[0]  # an ablation adds the variant's name
        prefix = f"{manifest.flow}." if manifest.flow in ("train", "evaluate") else f"curate.{step}.settings."
        run.warnings += [f"{name}: {advising_below(prefix, warning)}" for warning in manifest.warnings]
    return [
        Part(name=name, flow=result.flow, output=output.removeprefix(f"{run.output}/"), version=result.version)
        for name, output, result in done
    ]
