"""Reads what a variant changes in the curation steps, whether it is written with dots or nested."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from jori.infra.errors import UserError, within
from jori.infra.settings import is_section, is_setting, overridden, undotted
from jori.schemas.base import merged
from jori.schemas.pipeline import Step
from jori.tasks.pipeline.steps import Schemas, schema_of

CURATE = "curate"
Layer = dict[str, Any]
_HOW = "A variant may change curate.STEP.settings.NAME or curate.STEP.source."


def split_changes(layers: Sequence[Layer], steps: Mapping[str, Step]) -> tuple[list[Layer], dict[str, list[Layer]]]:
    """The layers for `train`, and by step those for its `settings` and `source`."""
    training, curation = [], dict[str, list[Layer]]()
    for layer in layers:
        training.append({name: value for name, value in layer.items() if name.partition(".")[0] != CURATE})
        for name in (name for name in layer if name not in training[-1]):
            for step, change in _step_changes(name, layer[name]):
                _require_step(step, steps)
                curation.setdefault(step, []).append(change)
    return training, curation


def _step_changes(name: str, value: Any) -> Iterator[tuple[str, Layer]]:
    match name.split(".", 3)[1:]:
        case [step, "source"]:
            yield step, {"source": value}
        case [step, "settings", setting]:
            yield step, {"settings": {setting: value}}
        case [] | [_] | [_, "settings"] if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from _step_changes(f"{name}.{key}", inner)
        case _:
            raise UserError(f"{name} cannot be varied. {_HOW}")


def _require_step(name: str, steps: Mapping[str, Step]) -> None:
    if name not in steps:
        raise UserError(f"`curate` has no step {name}. Its steps are: {', '.join(steps) or 'none'}.")


def changed_steps(
    steps: Mapping[str, Step], changes: Mapping[str, Sequence[Layer]], schemas: Schemas
) -> tuple[dict[str, Step], frozenset[str]]:
    """The steps that differ from the base run's, and the names of those whose `exclude.benchmarks` is named."""
    changed, own_exclude = {}, set()
    for name, layers in changes.items():
        with within(f"the step {name}"):
            base, schema = steps[name], schema_of(name, steps[name], schemas)
            named: Layer = reduce(merged, (undotted(schema, layer.get("settings", {})) for layer in layers), {})
            source = next((layer["source"] for layer in reversed(layers) if "source" in layer), base.source)
            settings = merged(undotted(schema, base.settings), named)
            is_same = overridden(schema, settings, []) == overridden(schema, {}, [base.settings])
            if source != base.source:  # it need not have the files of the base run's
                is_same, settings = False, settings | {"allow_shrink": True}
            if "benchmarks" in named.get("exclude", {}):
                own_exclude.add(name)
            if name in own_exclude or not is_same:
                changed[name] = overridden(Step, base.model_dump() | {"source": source, "settings": settings}, [])
    return changed, frozenset(own_exclude)


def is_step_section(name: str, steps: Mapping[str, Step], schemas: Schemas) -> bool:
    """Whether a mapping under this name in `grid` holds further settings, rather than one setting's values by name."""
    match name.split(".", 3)[1:]:
        case [] | [_] | [_, "settings"]:
            return True
        case [step, "settings", setting] if setting.startswith("signals."):
            return setting.count(".") < 2
        case [step, "settings", setting]:
            _require_step(step, steps)
            schema = schema_of(step, steps[step], schemas)
            return is_section(schema, setting) or is_setting(schema, f"{setting}.any_key")
    return False
