"""Reads and checks the file that `jori serve` takes. Importing this does not load Prefect."""

import asyncio
import difflib
import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import available_timezones

from pydantic import ValidationError

from jori.flows.catalog import FLOWS, load
from jori.flows.checks import check_curation
from jori.infra import storage
from jori.infra.errors import UserError, within
from jori.infra.settings import overridden, read_config, undotted
from jori.schemas.base import FlowSettings
from jori.schemas.pipeline import PipelineSettings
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
    planned = {}
    for name, one in [*(("default", Deployment(flow=flow)) for flow in FLOWS), *config.deployments.items()]:
        with within(f"the deployment {name}"):
            planned[one.flow, name] = _plan(name, one, folder)
    return list(planned.values())


def _plan(name: str, one: Deployment, folder: Path) -> Planned:
    schema = load(one.flow, "settings")
    given = undotted(schema, read_config(folder / one.settings) if isinstance(one.settings, str) else one.settings)
    settings = overridden(schema, given, [])
    if isinstance(settings, PipelineSettings):
        check_steps(settings, partial(load, part="settings"))
    given = _only(settings.model_dump(mode="json"), given)
    if re.search(PASSWORD_IN_ADDRESS, json.dumps([one.source, one.output, given])):
        raise UserError("An address holds a password, which Prefect would store. Put it in the environment.")
    for path in filter(None, (one.source, one.output)):
        storage.absolute(path)
    if one.timezone != "UTC" and one.timezone not in (zones := available_timezones()):
        nearest = difflib.get_close_matches(one.timezone, [*zones, "UTC"], n=1, cutoff=0)[0]
        raise UserError(f"Unknown time zone {one.timezone}. Did you mean {nearest}?")
    if one.cron is not None:
        _check_cron(one.cron)
        if not one.output:
            raise UserError("A schedule needs an output.")
        if not one.source and load(one.flow, "check") is check_curation:
            raise UserError(f"A schedule of the {one.flow} flow needs a source.")
    return Planned(name, one, given, settings)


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
