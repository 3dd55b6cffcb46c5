"""Keeps a rerun from silently dropping a setting that the current version was made with.

Whatever starts a run for a user calls `settings_for_run`. The parts of a pipeline or an ablation do not: their
settings are derived from those of the whole.
"""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path as File
from typing import Any

from jori.flows.catalog import FLOWS, load, settings_class, use_plugins
from jori.infra import storage, versions
from jori.infra.errors import UserError, reading_input
from jori.infra.overrides import Path, leaves, nested, overrides_of, recorded_overrides, value_at
from jori.infra.progress import console
from jori.infra.settings import (
    as_assignments,
    given_settings,
    is_section,
    is_setting,
    overridden,
    read_config,
    undotted,
)
from jori.schemas.base import FlowSettings, merged
from jori.schemas.benchmarks import source_of
from jori.schemas.manifest import Manifest
from jori.schemas.models import EMBEDDED
from jori.schemas.pipeline import PipelineSettings
from jori.schemas.recipe import RecipeSettings
from jori.tasks.pipeline.steps import benchmarks_no_longer_excluded, plan_steps, previous_version

_DECIDING_IN_MODELS = {"name", "revision", "replies_of", "extra", "profile", "predictions", "attempts"}
# These are part of a version's id, but do not change its rows.
_NEVER_DECIDING = ("limit", "shard_mb", "actors")
# A setting goes with the one beside it: a revision with its model, and a key with its server.
_BELONGS_TO = {"revision": ("name", "model"), "replies_of": ("name",), "api_key_env": ("url",)}
_FILE_SETTINGS = (
    "plugins",
    "exclude.benchmarks",
    "dedup.against",
    "blocklist.urls",
    "blocklist.words",
    "prompts",
    "rewrite.prompt",
    "images.root",
    "edu.labels",
    "edu.scorer.ko",
    "edu.scorer.en",
)


class SettingsDropped(UserError):
    """A run would drop settings, and `unnamed_settings` does not say what to do."""


def load_named_plugins(config: File | None, assignments: Sequence[str], settings: Mapping[str, Any]) -> bool:
    """A plugin's recipe brings the schema by which the other settings are read. Returns whether any are named."""
    plugins = _peek("plugins", config, assignments, settings)
    use_plugins(plugins)
    return bool(plugins)


def _peek(name: str, config: File | None, assignments: Sequence[str], settings: Mapping[str, Any]) -> Any:
    flags = [assignment for assignment in assignments if assignment.partition("=")[0].strip() == name]
    return {**(read_config(config) if config else {}), **given_settings(RecipeSettings, None, flags), **settings}.get(
        name
    )


def resolve_settings(
    flow: str,
    source: str | None,
    output: str,
    config: File | None = None,
    assignments: Sequence[str] = (),
    settings: Mapping[str, Any] = {},
    keep: bool = False,
    reset: bool = False,
) -> Any:
    """The settings of a run from the file, then each value of --set, then `settings`."""
    if keep and reset:
        raise UserError("Give --keep or --reset, not both.")
    settings = {**settings, "unnamed_settings": "keep" if keep else "reset"} if keep or reset else settings
    keeps = _peek("unnamed_settings", config, assignments, settings) == "keep"
    if not load_named_plugins(config, assignments, settings) and keeps and flow not in FLOWS:
        with reading_input():
            if head := versions.head_to_replace(storage.output_folder(output), flow):
                use_plugins(_from_here(head.manifest, "plugins", head.manifest.settings["plugins"]))
    schema = load(flow, "settings")
    given = merged(given_settings(schema, config, assignments), undotted(schema, settings))
    return settings_for_run(flow, source, output, given)


def settings_for_run(
    flow: str, source: str | None, output: str, given: Mapping[str, Any], unattended: bool = False
) -> Any:
    """`given` holds the settings that the user named, without dots. Writes nothing.

    An `unattended` run, which nobody could start again, keeps the settings over which another would stop.
    """
    try:
        with reading_input():
            return _resolve(flow, source, storage.output_folder(output), given)
    except SettingsDropped:
        if not unattended or "unnamed_settings" in given:
            raise
        return settings_for_run(flow, source, output, {**given, "unnamed_settings": "keep"})


def _resolve(flow: str, source: str | None, output: str, given: Mapping[str, Any]) -> Any:
    schema = load(flow, "settings")
    settings = overridden(schema, given, [])
    head = versions.head_to_replace(output, flow)
    # --source stands in for a mixture, unless it is the steps' source.
    named = (
        merged({"mixture": [], "train": {"mixture": []}}, given)
        if source and not getattr(settings, "curate", None)
        else given
    )
    given = merged(_choose(output, settings, _unnamed(schema, head.manifest if head else None, named)), given)
    settings = overridden(schema, given, [])
    if isinstance(settings, PipelineSettings) and settings.curate:
        settings = overridden(schema, given | {"curate": _resolve_steps(source, output, settings)}, [])
    return settings


def _resolve_steps(source: str | None, output: str, settings: PipelineSettings) -> dict[str, Any]:
    """Each step is checked against its own OUTPUT, which may have been made or rerun by hand."""
    curate = settings.model_dump(mode="json")["curate"]
    steps = plan_steps(source, output, settings, settings_class)
    for step in steps:
        unnamed = _unnamed(type(step.settings), previous_version(step, output), step.given)
        unnamed.pop(("exclude", "benchmarks"), None)  # which the pipeline adds to
        lost = list(map(source_of, benchmarks_no_longer_excluded(step, steps, output, settings)))
        also_dropped: dict[Path, Any] = {("exclude", "benchmarks"): lost} if lost else {}
        if kept := _choose(step.output, step.settings, unnamed, also_dropped, step.prefix):
            curate[step.name]["settings"] = merged(kept, step.given)
    return curate


def _unnamed(schema: type[FlowSettings], current: Manifest | None, given: Mapping[str, Any]) -> dict[Path, Any]:
    """The current version's overrides that `given` does not name."""
    if current is None:
        return {}
    names = [".".join(path) for path, value in leaves(given) if not is_section(schema, ".".join(path))]
    overrides = recorded_overrides(current)
    if issubclass(schema, PipelineSettings):  # a step's settings are checked with that step
        steps = overrides.get("curate", {}).items()
        bare = {name: {key: value for key, value in step.items() if key != "settings"} for name, step in steps}
        overrides = overrides | ({"curate": bare} if bare else {})

    def is_named(name: str) -> bool:
        return any(f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in names)

    def has_new_owner(path: Path) -> bool:
        owners = [(*path[:-1], key) for key in _BELONGS_TO.get(path[-1], ())]
        return any(
            is_named(".".join(owner)) and value_at(given, owner) != value_at(current.settings, owner)
            for owner in owners
        )

    def has_lost_its_plugin(path: Path) -> bool:
        if path[0] != "signals" or not is_named("plugins"):
            return False
        from jori.tasks.engine.plugins import signals_of

        remaining = [signal.name for signal in signals_of(RecipeSettings(plugins=given["plugins"]).plugins, {})]
        before = {
            name: current.settings[name] for name in getattr(schema, "AFTER_KEPT", ()) if name in current.settings
        }
        declared = getattr(schema.model_validate(before), "declared_signals", ())
        return path[1] not in [*remaining, *declared]

    overrides = nested({path: value for path, value in leaves(overrides) if not has_lost_its_plugin(path)})
    return {
        path: _from_here(current, ".".join(path), value)
        for path, value in leaves(overrides)
        if is_setting(schema, ".".join(path)) and not is_named(".".join(path)) and not has_new_owner(path)
    }


def _from_here(manifest: Manifest, name: str, value: Any) -> Any:
    """A relative path meant a file below the folder in which that version's run was started."""
    folder = manifest.working_directory
    if not folder or folder == os.getcwd() or not (name in _FILE_SETTINGS or name.endswith(".predictions")):  # noqa: PTH109
        return value
    if isinstance(value, list):
        return [_from_here(manifest, name, item) for item in value]
    if isinstance(value, dict):  # a benchmark
        return value | {key: _from_here(manifest, name, value.get(key)) for key in ("source", "image_root")}
    if name == "rewrite.prompt" and value in ("recaption", "translate"):
        return value
    if name == "plugins" and not (value.lower().endswith(".py") or "/" in value):  # a module
        return value
    return value and storage.absolute(value if value.startswith("~") else storage.resolve(folder, value))


def _choose(
    output: str,
    settings: FlowSettings,
    unnamed: Mapping[Path, Any],
    also_dropped: Mapping[Path, Any] = {},
    prefix: str = "",
) -> dict[str, Any]:
    """The settings to take over from the current version."""
    values = settings.model_dump(mode="json")
    deciding = {path: value for path, value in unnamed.items() if _decides_rows(type(settings), path, unnamed)}
    if also_dropped or any(value != value_at(values, path) for path, value in deciding.items()):
        listed = "".join(
            f"\n  {prefix}{'.'.join(path)}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            for path, value in (deciding | dict(also_dropped)).items()
        )
        problem = f"The current version of {output} was made with settings that this run does not name"
        if settings.unnamed_settings == "stop":
            raise SettingsDropped(
                f"{problem}, and would drop:{listed}\nName them again, or add --keep to take them from that version, "
                "or --reset to take the defaults. In a file or a form, set unnamed_settings to keep or reset."
            )
        console.print(f"{problem}. They are {'kept' if settings.unnamed_settings == 'keep' else 'dropped'}:{listed}")
    return nested(unnamed) if settings.unnamed_settings == "keep" else {}


def _decides_rows(schema: type[FlowSettings], path: Path, unnamed: Mapping[Path, Any], depth: int = 0) -> bool:
    """`depth` is the place in the path at which the settings of `schema` begin."""
    first, *rest = path[depth:]
    inner = schema.model_fields[first].default
    if isinstance(inner, FlowSettings):
        return _decides_rows(type(inner), path, unnamed, depth + 1)
    if first == "models":  # where a model runs decides nothing, unless that is all that chooses the model
        is_only_choice = rest[-1:] == ["url"] and unnamed[path] == EMBEDDED
        return is_only_choice or not _DECIDING_IN_MODELS.isdisjoint(rest[:2])
    if first == "curate":
        return True
    operational = schema.OPERATIONAL.get(first, ())
    return not (operational is True or (rest and rest[0] in operational) or path[-1] in _NEVER_DECIDING)


def command_for(output: str, current: Manifest, settings: FlowSettings) -> str:
    """The shell command that runs the current version's flow and source with these settings."""
    values = settings.model_dump(mode="json")
    # Those that go back to their defaults must be named too.
    paths = [
        path for overrides in (recorded_overrides(current), overrides_of(settings)) for path, _ in leaves(overrides)
    ]
    chosen = {path: value_at(values, path) for path in paths if is_setting(type(settings), ".".join(path))}
    for path, value in list(chosen.items()):
        if path[0] == "signals" and value == value_at(current.settings, path) != value_at(
            recorded_overrides(current), path
        ):
            del chosen[path]  # a plugin's default
        elif value == value_at(current.settings, path):
            chosen[path] = _from_here(current, ".".join(path), value)
    if values.get("limit"):
        chosen["limit",] = values["limit"]
    flags = [word for assignment in as_assignments(type(settings), nested(chosen)) for word in ("--set", assignment)]
    return shlex.join(["jori", "run", current.flow, "--source", current.source, "--output", output, *flags])
