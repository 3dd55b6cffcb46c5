"""The flows that the command line knows, by name."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from jori.infra.errors import UserError


class Flow(NamedTuple):
    """Each field names an object, which is imported only when it is needed."""

    settings: str
    check_input: str
    warm_up: str
    flow: str
    rules: str
    forecast: str


FLOWS = {
    "interleaved": Flow(
        "jori.schemas.interleaved:InterleavedSettings",
        "jori.tasks.interleaved.measure:check_input",
        "jori.tasks.interleaved.measure:warm_up",
        "jori.flows.interleaved:interleaved",
        "jori.tasks.interleaved.rules:all_rules",
        "jori.tasks.interleaved.tune:forecast",
    ),
}


def load(flow: str, field: str) -> Any:
    if flow not in FLOWS:
        raise UserError(f"Unknown flow {flow}. The flows are: {', '.join(FLOWS)}.")
    return resolve_name(getattr(FLOWS[flow], field))
