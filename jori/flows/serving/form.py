"""A deployment's parameters as the JSON schema from which Prefect draws its form, and by which it refuses a run."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from jori.infra.overrides import ABSENT, leaves, nested, value_at
from jori.infra.settings import overridden, undotted
from jori.schemas.base import FlowSettings, merged
from jori.schemas.serve import PASSWORD_IN_ADDRESS

Schema = dict[str, Any]
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "over", "maximum": "at most", "exclusiveMaximum": "under"}
_NO_SECRET = {"$ref": "#/definitions/no_secret"}
# Prefect stores a run's parameters before jori sees them, so it has to refuse a secret itself, at any depth.
_SECRETS = {
    "pattern": f"^(?!.*{PASSWORD_IN_ADDRESS})",
    "patternProperties": {
        r"(^|\.)api_key_env$": {"pattern": "^[A-Z_][A-Z0-9_]{0,63}$"},
        r"(^|\.)url$": {"pattern": "^(?!.*://.*[@?])", "items": {"pattern": "^[^@?]*$"}},
    },
    "additionalProperties": _NO_SECRET,
    "items": _NO_SECRET,
}


def form_schema(settings: FlowSettings) -> Schema:
    schema = settings.model_json_schema()
    section = _for_form(schema, schema.get("$defs", {}))
    _fill_in(section, settings.model_dump(mode="json"), _decided_by_presets(type(settings)))
    source = "A file, folder or glob, local or remote. Flows that list their data need none."
    fields = {
        "source": {"type": "string", "description": source},
        "output": {"type": "string", "description": "A folder, local or remote."},
        "settings": section,
    }
    return {
        "type": "object",
        "properties": _labelled(fields),
        "required": ["output"],
        "allOf": [_NO_SECRET],
        "definitions": {"no_secret": _SECRETS},
    }


def named_in_run(schema: type[FlowSettings], deployed: Mapping[str, Any], sent: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a deployment and its run name. The form sends every field, so one left as it was names none."""
    shown, presets = overridden(schema, deployed, []).model_dump(mode="json"), _decided_by_presets(schema)
    changed = {
        path: value
        for path, value in leaves(sent)
        if value != value_at(shown, path) or value_at(presets, path) is not ABSENT
    }
    return merged(deployed, undotted(schema, nested(changed)))


def _decided_by_presets(schema: type[FlowSettings]) -> dict[str, Any]:
    return reduce(merged, schema.PRESETS.values(), {})


def _for_form(schema: Schema, definitions: Mapping[str, Schema]) -> Schema:
    """References are written out, since each use of a section has its own values."""
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], {}) | schema
    # Keys are jori's to check: it takes dotted ones, and suggests the nearest. Python cannot read all its patterns.
    dropped = ("$ref", "$defs", "title", "additionalProperties", "patternProperties", "propertyNames", "pattern")
    result = {key: value for key, value in schema.items() if key not in dropped}
    if "items" in result:
        result["items"] = _for_form(result["items"], definitions)
    for key in {"anyOf", "prefixItems"} & result.keys():
        result[key] = [_for_form(inner, definitions) for inner in result[key]]
    if "properties" in result:
        result["properties"] = _labelled(
            {name: _for_form(inner, definitions) for name, inner in result["properties"].items()}
        )
    return result


def _labelled(fields: Mapping[str, Schema]) -> dict[str, Schema]:
    """The form shows no bounds by itself, and PostgreSQL forgets the order of keys."""
    result = {}
    for position, (name, field) in enumerate(fields.items()):
        kinds = [field, *field.get("anyOf", ())]
        bounds = ", ".join(f"{words} {kind[key]:,}" for kind in kinds for key, words in _BOUNDS.items() if key in kind)
        description = field.get("description", "") + f" {bounds.capitalize()}." * bool(bounds)
        result[name] = field | {"title": name, "position": position, "description": description}
    return result


def _fill_in(section: Schema, values: Mapping[str, Any], preset: Mapping[str, Any]) -> None:
    """The form sends all that it shows. So what a preset decides stays empty, or another preset would do nothing."""
    for name, field in section["properties"].items():
        field.pop("default", None)
        if "properties" in field:
            _fill_in(field, values[name], preset.get(name, {}))
        elif name in preset:
            now = " ".join(values[name]) if isinstance(values[name], list) else values[name]
            field["description"] += f" Empty leaves it to the deployment or the preset: now {now}."
        else:
            field["default"] = values[name]
