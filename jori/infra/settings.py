"""Settings from files and --set flags, and back to YAML."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError

from jori.infra.errors import UserError
from jori.infra.escaping import printable_json
from jori.schemas.base import merged

AnySettings = TypeVar("AnySettings", bound=BaseModel)


def load_settings(
    schema: type[AnySettings],
    config: Path | None = None,
    assignments: Sequence[str] = (),
    base: Mapping[str, Any] | None = None,
) -> AnySettings:
    """Defaults, then `base`, then the file, then each assignment."""
    return overridden(schema, merged(base or {}, given_settings(schema, config, assignments)), [])


def given_settings(schema: type[BaseModel], config: Path | None, assignments: Sequence[str]) -> dict[str, Any]:
    """Only those that the file or an assignment names, without dots."""
    known = dict(_fields(schema))
    layers = [read_config(config)] if config else []
    layers += [_parse_assignment(assignment, known) for assignment in assignments]
    return reduce(merged, (undotted(schema, layer) for layer in layers), {})


def as_assignments(schema: type[BaseModel], given: Mapping[str, Any]) -> list[str]:
    """The values of --set that `given_settings` reads back as `given`."""
    known = dict(_fields(schema))

    def assignment(name: str, value: Any) -> str:
        with suppress(UserError):
            if isinstance(value, str) and _parse_assignment(f"{name}={value}", known) == {name: value}:
                return f"{name}={value}"
        text = json.dumps(value, ensure_ascii=False)  # YAML reads neither JSON's surrogates nor raw control codes
        return f"{name}=" + "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)

    def assignments(section: Mapping[str, Any], prefix: str) -> Iterator[str]:
        for key, value in section.items():
            is_bounds = isinstance(value, dict) and value and f"{prefix}{key}.".startswith("signals.")
            if is_bounds or (prefix + key in known and _section(known[prefix + key])):
                yield from assignments(value, f"{prefix}{key}.")
            else:
                yield assignment(prefix + key, value)

    return list(assignments(given, ""))


def overridden(schema: type[AnySettings], base: Mapping[str, Any], layers: Sequence[Mapping[Any, Any]]) -> AnySettings:
    """Each layer replaces only the settings that it names, which it may do with dots."""
    given = dict(base)
    for layer in layers:
        given = merged(given, undotted(schema, layer))
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "value_error":  # the value may be a secret
            raise UserError(f"Setting {name} is wrong: {first['ctx']['error']}.") from None
        raise UserError(f"Setting {name} cannot be {first['input']!r}. {first['msg']}.") from None


def undotted(schema: type[BaseModel], layer: Mapping[Any, Any]) -> dict[str, Any]:
    return _nested(layer, dict(_fields(schema)))


def is_section(schema: type[BaseModel], name: str) -> bool:
    return any(other.startswith(f"{name}.") for other, _ in _fields(schema))


def is_setting(schema: type[BaseModel], name: str) -> bool:
    known = dict(_fields(schema))
    return name in known or _is_in_a_mapping(name, known)


def as_yaml(settings: BaseModel, indent: str = "") -> str:
    lines = []
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if isinstance(value, BaseModel):
            lines += ["", f"{indent}# {value.__doc__}", f"{indent}{name}:", as_yaml(value, indent + "  ")]
        else:
            text = printable_json(json.dumps(value, ensure_ascii=False, default=BaseModel.model_dump))
            lines.append(f"{indent}{name}: {text}  # {field.description}")
    return "\n".join(lines).lstrip("\n")


def _section(field: FieldInfo) -> type[BaseModel] | None:
    return type(field.default) if isinstance(field.default, BaseModel) else None


def _fields(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        if section := _section(field):
            yield from _fields(section, f"{prefix}{name}.")


def _nested(layer: Mapping[Any, Any], known: Mapping[str, FieldInfo], prefix: str = "") -> dict[str, Any]:
    """Check every key, and turn dotted ones into sections."""
    result: dict[str, Any] = {}
    for key, value in layer.items():
        name = f"{prefix}{key}"
        if name not in known and not _is_in_a_mapping(name, known):
            raise UserError(f"Unknown setting {name}. Did you mean {_nearest(name, known)}?")
        if name in known and _section(known[name]):
            if not isinstance(value, Mapping | None):
                example = next(other for other in known if other.startswith(f"{name}."))
                raise UserError(f"{name} is a section of settings, not a value. Set one of them, such as {example}.")
            value = _nested(value or {}, known, f"{name}.")
        for part in reversed(str(key).split(".")):
            value = {part: value}
        result = merged(result, value)
    return result


def _is_in_a_mapping(name: str, known: Mapping[str, FieldInfo]) -> bool:
    """Such a setting takes any keys."""
    return any(name.startswith(f"{other}.") and get_origin(field.annotation) is dict for other, field in known.items())


def _nearest(name: str, known: Mapping[str, FieldInfo]) -> str:
    same_ending = [other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2]]
    return difflib.get_close_matches(name, same_ending or known, n=1, cutoff=0)[0]


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        place = f" (line {mark.line + 1})" if mark else ""
        raise UserError(f"{origin} is not valid UTF-8 YAML: {problem}{place}.") from None


def read_config(path: Path) -> Mapping[Any, Any]:
    try:
        content = _parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(content, Mapping | None):
        raise UserError(f"{path} must map settings to values, as `jori settings FLOW` prints them.")
    return content or {}


def _parse_assignment(assignment: str, known: Mapping[str, FieldInfo]) -> dict[str, Any]:
    name, equals, text = assignment.partition("=")
    name = name.strip()
    if not equals:
        raise UserError(f"--set takes NAME=VALUE, not {assignment!r}.")
    # Text stays as typed: YAML would read the token [PHONE] as a list.
    annotation = known[name].annotation if name in known else Any if _is_in_a_mapping(name, known) else str
    if annotation is str or (annotation == str | None and text != "null"):
        return {name: text}
    if not text.strip():
        raise UserError(f"--set {name}= needs a value; null turns a rule off.")
    kinds = {
        get_origin(member) or member
        for member in (annotation, *(get_args(annotation) if get_origin(annotation) is not list else ()))
    }
    if list in kinds and str not in kinds and text != "null" and not text.lstrip().startswith("["):
        text = f"[{text}]"
    return {name: _parse_yaml(text, f"The value of {name}")}
