"""A deployment's parameters as the JSON schema from which Prefect draws its form, and by which it refuses a run."""

from collections.abc import Mapping, Sequence
from typing import Any

from jori.flows.catalog import FLOWS, load
from jori.flows.serving.parameters import decided_by_presets
from jori.infra.errors import UserError
from jori.infra.overrides import value_at
from jori.schemas.base import FlowSettings
from jori.schemas.models import EMBEDDED
from jori.schemas.recipe import ModelRecipeSettings
from jori.schemas.serve import PASSWORD_IN_ADDRESS

Schema = dict[str, Any]
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "over", "maximum": "at most", "exclusiveMaximum": "under"}
_NO_SECRET = {"$ref": "#/definitions/no_secret"}
# Prefect stores a run's parameters before jori sees them, so it has to refuse a secret itself, at any depth.
_SECRETS = {
    "pattern": f"(?s)^(?!.*{PASSWORD_IN_ADDRESS})",
    "patternProperties": {
        r"(^|\.)api_key_env$": {"pattern": "^[A-Z_][A-Z0-9_]{0,63}$"},
        r"(^|\.)url$": {"pattern": "(?s)^(?!.*://.*[@?])", "items": {"pattern": "^[^@?]*$"}},
    },
    "additionalProperties": _NO_SECRET,
    "items": _NO_SECRET,
}


# The flows that take a list in place of a source.
_SOURCE_LISTS = {"train": "mixture", "evaluate": "benchmarks"}


def form_schema(flow: str, settings: FlowSettings) -> Schema:
    """The source, the output and the settings that still need a value come first, as fields of their own."""
    schema = settings.model_json_schema()
    section = _for_form(schema, schema.get("$defs", {}))
    _fill_in(section, settings.model_dump(mode="json"), decided_by_presets(type(settings)))
    first = {name: _take_field(section, name) for name in _lacking(flow, settings)}
    # The flow's own settings, then those that all recipes or all flows have.
    shared = [*ModelRecipeSettings.model_fields][::-1]
    order = sorted(section["properties"], key=lambda name: shared.index(name) if name in shared else -1)
    for position, name in enumerate(order):
        section["properties"][name]["position"] = position
    source = "A file, folder or glob, local or remote."
    if flow in _SOURCE_LISTS:
        source += f" Or leave it empty, and fill in {_SOURCE_LISTS[flow]} below."
    fields = {
        "source": {"type": "string", "description": source},
        "output": {"type": "string", "description": "A folder, local or remote."},
        **first,
        "settings": section,
    }
    return {
        "type": "object",
        "properties": _labelled(fields),
        "required": [*["source"] * bool(load(flow, "recipe")), "output", *blank_fields(flow, settings)],
        "allOf": [_NO_SECRET],
        "definitions": {"no_secret": _SECRETS},
    }


def blank_fields(flow: str, settings: FlowSettings) -> dict[str, Any]:
    """Parameters for the deployment. With these, Prefect accepts a run that gives a required value another way."""
    values = settings.model_dump(mode="json")
    blanks = {name: {} if value_at(values, (*name.split("."),)) == {} else "" for name in _lacking(flow, settings)}
    needs_source = flow in _SOURCE_LISTS and not values[_SOURCE_LISTS[flow]]
    return {"source": "", **blanks} if needs_source else blanks


def _lacking(flow: str, settings: FlowSettings) -> list[str]:
    values = settings.model_dump(mode="json")
    try:
        names = _model_settings(flow, settings) if load(flow, "recipe") else FLOWS[flow].needs
    except UserError:  # a recipe that cannot name its roles before it has models
        names = FLOWS[flow].needs if flow in FLOWS else ()
    return [name for name in names if not value_at(values, (*name.split("."),))]


def _model_settings(flow: str, settings: Any) -> Sequence[str]:
    """The url and the name of each model that a recipe asks and has not been given."""
    models = settings.models
    roles = map(models.section_of, load(flow, "recipe")(settings).roles)
    unset = [role for role in roles if not getattr(models, role).url]
    sections = dict.fromkeys(role if role in models.CHECKING else "default" for role in unset)
    lacking = [section for section in sections if getattr(models, section).url != EMBEDDED]
    return [f"models.{section}.{key}" for section in lacking for key in ("url", "name")]


def _take_field(section: Schema, name: str) -> Schema:
    """Moves it out of its section, and leaves it one type to enter."""
    *parents, key = name.split(".")
    for parent in parents:
        section = section["properties"][parent]
    field = section["properties"].pop(key)
    return {"type": field.get("type", "string"), "description": field["description"]}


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
