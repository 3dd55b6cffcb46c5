"""Reads the parameters that Prefect holds for a deployment or a run, and words messages for those who typed them."""

import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

from jori.flows.catalog import load, use_plugins
from jori.infra.errors import UserError
from jori.infra.overrides import ABSENT, leaves, nested, value_at
from jori.infra.settings import overridden, undotted
from jori.schemas.base import FlowSettings, merged

Parameters = Mapping[str, Any]  # source, output, settings, and by its dotted name each setting that the form puts first


def location(parameters: Parameters, name: str) -> str | None:
    """The source or the output. The form's fields take Enter as a line break."""
    value = parameters.get(name)
    # Whoever starts a run may tell Prefect not to check it.
    if not isinstance(value, str | None) or re.search(r"[\r\n]", (value or "").strip()):
        raise UserError(f"The {name} must be one line of text.")
    return (value or "").strip() or None


def named_settings(
    flow: str, in_file: Mapping[str, Any], deployed: Parameters, run: Parameters, scheduled: bool = False
) -> dict[str, Any]:
    """The settings that the file names, then the deployment as the UI has left it, then a run."""
    use_plugins(_section(deployed).get("plugins") or in_file.get("plugins"))
    schema, section = load(flow, "settings"), _section(run)
    if scheduled:  # the form for schedules sends null for each untouched field that it shows as null
        defaults = schema().model_dump(mode="json")
        section = nested(
            {path: new for path, new in leaves(section) if (new, value_at(defaults, path)) != (None, None)}
        )
    named = dict(in_file)
    for sent in (
        _section(deployed),
        _first_fields(schema, deployed, {}),
        section,
        _first_fields(schema, run, deployed),
    ):
        named = named_in_run(schema, named, sent)
    return named


def _section(parameters: Parameters) -> Mapping[str, Any]:
    if not isinstance(section := parameters.get("settings") or {}, Mapping):
        raise UserError("The settings must be a mapping.")
    return section


def _first_fields(schema: type[FlowSettings], parameters: Parameters, inherited: Parameters) -> dict[str, Any]:
    filled = {
        name: value for name, value in parameters.items() if value and name not in ("source", "output", "settings")
    }
    return undotted(schema, {name: value for name, value in filled.items() if value != inherited.get(name)})


def named_in_run(schema: type[FlowSettings], deployed: Mapping[str, Any], sent: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a deployment and its run name. The form sends every field, so one left as it was names none."""
    shown, presets = overridden(schema, deployed, []).model_dump(mode="json"), decided_by_presets(schema)
    changed = {
        path: value.strip("\r\n") if isinstance(value, str) else value
        for path, value in leaves(sent)
        if value != value_at(shown, path) or value_at(presets, path) is not ABSENT
    }
    return merged(deployed, undotted(schema, nested(changed)))


def decided_by_presets(schema: type[FlowSettings]) -> dict[str, Any]:
    return reduce(merged, schema.PRESETS.values(), {})


_FORM_WORDS = {
    r"Name them again, or add --keep .*": "Name them again, or set unnamed_settings to keep or reset.",
    r"\badd --set ": "set ",
    r"\bAdd --set ": "Set ",
    r"(=\S+) --set ": r"\1 and ",
    r"--set ": "",
    r"--(source|output)\b": r"the \1",
}


def in_form_words(message: str) -> str:
    """A message names flags, and the form has fields."""
    for pattern, words in _FORM_WORDS.items():
        message = re.sub(pattern, words, message)
    return message
