"""From a pipeline's settings to the runs of its curation flows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

from jori.infra import storage, versions
from jori.infra.errors import UserError, within
from jori.infra.settings import is_section, overridden
from jori.schemas.pipeline import Curation, PipelineSettings, Step

Schemas = Callable[[str], Any]  # a flow's class of settings, by its name
_TAKEN = ("train", "evaluate", "versions", "cache", "images", "pins", "checkpoints")


class Planned(NamedTuple):
    name: str
    flow: str
    source: str
    output: str
    settings: Any


def plan_steps(source: str | None, output: str, settings: PipelineSettings, schemas: Schemas) -> list[Planned]:
    """Benchmarks come first, so that their documents can be kept out of the training data."""
    if not settings.curate:
        raise UserError("A pipeline needs a step, such as --set curate.interleaved.source=posts/.")
    steps = []
    for name, step in settings.curate.items():
        with within(f"the step {name}"):
            steps.append(_plan(name, step, source, output, settings, schemas))
    if len({step.output for step in steps}) < len(steps):
        raise UserError("Two steps have one output.")
    roles = {role for flow in get_args(Curation) for role in _roles(schemas(flow))}
    if unknown := sorted(settings.models.keys() - roles):
        raise UserError(f"No flow has the role models.{unknown[0]}. The roles are: {', '.join(sorted(roles))}.")
    return sorted(steps, key=lambda step: step.flow != "benchmark")


def check_steps(settings: PipelineSettings, schemas: Schemas) -> None:
    """What needs no source. To the pipeline's own schema a step's settings are any JSON, a pasted key included."""
    for name, step in settings.curate.items():
        with within(f"the step {name}"):
            overridden(schemas(_flow_of(name, step)), {}, [step.settings])


def _flow_of(name: str, step: Step) -> str:
    if (flow := step.flow or name) not in get_args(Curation):
        raise UserError(f"Set its flow to one of: {', '.join(get_args(Curation))}.")
    if name in _TAKEN:
        raise UserError("The pipeline has a folder of its own with that name. Choose another.")
    return flow


def _roles(schema: Any) -> list[str]:
    models = schema.model_fields.get("models")
    return [
        name for name in (type(models.default).model_fields if models else ()) if is_section(schema, f"models.{name}")
    ]


def _plan(
    name: str, step: Step, root: str | None, output: str, settings: PipelineSettings, schemas: Schemas
) -> Planned:
    flow = _flow_of(name, step)
    if not (source := step.source or root):
        raise UserError("It has no source, and there is no --source.")
    if root and step.source and not step.source.startswith("~"):
        source = storage.resolve(storage.absolute(root), step.source)
    schema = schemas(flow)
    shared = settings.model_dump(include={"workers", "allow_shrink", "shard_mb"}, exclude_defaults=True)
    roles = settings.model_dump(include={"models": set(_roles(schema))}, exclude_defaults=True).get("models")
    # A step that names a model does so in full, so that one server's key never goes to another.
    own = overridden(schema, {}, [step.settings])
    lent = {role: given for role, given in (roles or {}).items() if not getattr(own.models, role).url}
    chosen = overridden(schema, shared | ({"models": lent} if lent else {}), [step.settings])
    return Planned(name, flow, storage.absolute(source), storage.absolute(step.output or f"{output}/{name}"), chosen)


def sparing_benchmarks(step: Planned, steps: Sequence[Planned], settings: PipelineSettings) -> Any:
    """The step's settings. A pdf step leaves out the documents of every benchmark that the pipeline makes or scores."""
    if step.flow != "pdf":
        return step.settings
    made = [other.output for other in steps if other.flow == "benchmark"]
    scored = [storage.absolute(one.source) for one in settings.evaluate.benchmarks if one.source not in settings.curate]
    outputs = dict.fromkeys([*step.settings.exclude.benchmarks, *made, *filter(_is_a_benchmark, scored)])
    return step.settings.model_copy(
        update={"exclude": step.settings.exclude.model_copy(update={"benchmarks": list(outputs)})}
    )


def _is_a_benchmark(source: str) -> bool:
    manifest = versions.manifest_if_output(source)
    return manifest is not None and manifest.flow == "benchmark"
