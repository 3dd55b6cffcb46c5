"""What `jori tune` needs in every flow."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from jori.infra import versions
from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.infra.hashing import code_version
from jori.schemas.base import FlowSettings
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Manifest, Stage


class Forecast(NamedTuple):
    stages: list[Stage]
    unknown: list[str]  # empty where the counts are exact


def refuse_changes(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    """Takes what the stored signals depend on, by name."""
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            raise UserError(
                f"Stored signals cannot tell what another {name} would keep: it changes what is measured, not a "
                "threshold. Use `jori run`."
            )


def refuse_changes_except(before: FlowSettings, after: FlowSettings, *tunable: str) -> None:
    """Takes the dotted names of settings, or of whole sections."""
    free = tuple(f"{name}." for name in ("workers", "allow_shrink", "unnamed_settings", *tunable))

    def fixed(settings: FlowSettings) -> dict[str, object]:
        return {name: own for name, own in dotted(settings.model_dump()).items() if not f"{name}.".startswith(free)}

    refuse_changes(fixed(before), fixed(after))


@contextmanager
def stored_lineage(output: str, manifest: Manifest) -> Iterator[Lineage]:
    """Within it, a missing file is taken for a cache entry that has gone."""
    lineage = versions.read_lineage(output, manifest.version)
    gone = UserError(f"{output} has no stored signals from this release of jori. Run the flow once more, then tune.")
    if lineage is None or lineage.code != code_version():
        raise gone
    try:
        yield lineage
    except FileNotFoundError:
        raise gone from None
