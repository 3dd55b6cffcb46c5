"""Reads and checks the file that `jori serve` takes. Importing this does not load Prefect."""

import asyncio
import difflib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import available_timezones

from pydantic import ValidationError

from jori.flows.catalog import FLOWS, installed_recipes, load, settings_class, use_plugins
from jori.flows.checks import check_curation
from jori.infra import storage
from jori.infra.errors import UserError, within
from jori.infra.settings import overridden, read_config, undotted
from jori.schemas.base import FlowSettings
from jori.schemas.pipeline import PipelineSettings
from jori.schemas.recipe import RecipeSettings
from jori.schemas.serve import PASSWORD_IN_ADDRESS, Deployment, ServeConfig
from jori.tasks.pipeline.steps import check_steps


class Planned(NamedTuple):
    name: str
    deployment: Deployment
    given: dict[str, Any]  # only the settings that the file names, without dots
    settings: FlowSettings


def read_serve_config(path: Path | None) -> ServeConfig:
    try:
        return ServeConfig.model_validate(read_config(path) if path else {})
    except ValidationError as error:
        first = error.errors()[0]
        place, problem = ".".join(map(str, first["loc"])), first["msg"]
        if first["type"] == "extra_forbidden":
            keys = (Deployment if len(first["loc"]) > 1 else ServeConfig).model_fields
            problem = f"The keys are: {', '.join(keys)}"
        raise UserError(f"{path}: {place} is wrong. {problem}.") from None


def plan_deployments(config: ServeConfig, folder: Path) -> list[Planned]:
    """One named `default` for each flow, and the file's. Settings files lie in `folder`."""
    plugins = [_beside(folder, name) for name in config.plugins]
    defined_in = {flow: plugin for plugin in plugins for flow in use_plugins(plugin)}
    defaults = [Deployment(flow=flow) for flow in dict.fromkeys([*FLOWS, *installed_recipes(), *defined_in])]
    planned: dict[tuple[str, str], Planned] = {}
    for name, deployment in [*(("default", default) for default in defaults), *config.deployments.items()]:
        with within(f"the deployment {name}"):
            planned[deployment.flow, name] = _plan(name, deployment, folder, defined_in.get(deployment.flow))
    return list(planned.values())


def _beside(folder: Path, plugin: str) -> str:
    is_relative_file = plugin.endswith(".py") and "://" not in plugin and not plugin.startswith("~")
    return storage.absolute(str(folder / plugin)) if is_relative_file else plugin


def _plan(name: str, deployment: Deployment, folder: Path, plugin: str | None) -> Planned:
    """`plugin` defines its recipe, if that is one of the file's `plugins`."""
    named = read_config(folder / deployment.settings) if isinstance(deployment.settings, str) else deployment.settings
    if plugin:
        further = overridden(RecipeSettings, {"plugins": named.get("plugins", [])}, []).plugins
        named = {**named, "plugins": list(dict.fromkeys([plugin, *further]))}
    use_plugins(named.get("plugins"))
    schema = load(deployment.flow, "settings")
    given = undotted(schema, named)
    settings = overridden(schema, given, [])
    if isinstance(settings, PipelineSettings):
        check_steps(settings, settings_class)
    given = _only(settings.model_dump(mode="json"), given)
    if re.search(PASSWORD_IN_ADDRESS, json.dumps([deployment.source, deployment.output, given])):
        raise UserError("An address holds a password, which Prefect would store. Put it in the environment.")
    if deployment.source:
        storage.normal(deployment.source)  # each run pins a commit of its own
    if deployment.output:
        storage.output_folder(deployment.output)
    if deployment.timezone != "UTC" and deployment.timezone not in (zones := available_timezones()):
        nearest = difflib.get_close_matches(deployment.timezone, [*zones, "UTC"], n=1, cutoff=0)[0]
        raise UserError(f"Unknown time zone {deployment.timezone}. Did you mean {nearest}?")
    if deployment.cron is not None:
        _check_cron(deployment.cron)
        if not deployment.output:
            raise UserError("A schedule needs an output.")
        if not deployment.source and load(deployment.flow, "check") is check_curation:
            raise UserError(f"A schedule of the {deployment.flow} flow needs a source.")
    return Planned(name, deployment, given, settings)


def _only(values: Any, given: Any) -> Any:
    """The given settings as they were understood: the form refuses "5" for 5."""
    if isinstance(values, Mapping) and isinstance(given, Mapping):
        return {key: _only(values[key], value) for key, value in given.items()}
    return values


def _check_cron(line: str) -> None:
    from prefect.server.schemas.schedules import CronSchedule

    try:
        asyncio.run(CronSchedule(cron=line).get_dates(1))  # 31 February never comes
    except ValueError:
        raise UserError(
            f"The cron line {line!r} names no time. It takes minute, hour, day, month and weekday, as in '0 3 * * mon'."
        ) from None
