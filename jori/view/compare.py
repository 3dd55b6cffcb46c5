"""An output's versions, and two of them side by side."""

import itertools
from typing import Any

import numpy as np
from starlette.responses import Response

from jori.infra import versions
from jori.infra.dotted import dotted
from jori.infra.overrides import ABSENT
from jori.schemas.manifest import Manifest
from jori.view.cards import cards_at
from jori.view.version import Version, all_manifests
from jori.view.visit import Visit

_ROWS_SHOWN = 8


def differences(before: Manifest, after: Manifest) -> dict[str, tuple[Any, Any]]:
    old, new = ({"source": manifest.source, **dotted(manifest.settings)} for manifest in (before, after))
    pairs = {name: (old.get(name, ABSENT), new.get(name, ABSENT)) for name in old | new}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def not_kept_in(version: Version, other: Version) -> np.ndarray:
    """Whether each row of `signals` is kept here, and rejected or absent there."""
    there = other.signals.column("id").filter(other.is_kept)
    return version.is_kept & version.is_final & ~version.signals.is_in("id", there)


def versions_page(visit: Visit) -> Response:
    manifests = all_manifests(visit.output)
    changes = [differences(before, after) for after, before in itertools.pairwise(manifests)]
    return visit.render(
        "versions", manifests=manifests, changes=changes, current=versions.current(visit.output).version
    )


def compare_page(visit: Visit) -> Response:
    earlier = visit.at(visit.query.get("before"))
    before, after, sides = earlier.version, visit.version, {}
    if before.has_records and after.has_records:
        for name, here, there in (("came", visit, before), ("went", earlier, after)):
            places = np.flatnonzero(not_kept_in(here.version, there))
            cards = cards_at(here, places[:_ROWS_SHOWN].tolist())
            verdicts = there.rows_by_id("signals", [card.row["id"] for card in cards], ["id", "stage", "reason"])
            link = here.link("records", not_kept_in=there.manifest.version)
            sides[name] = {"visit": here, "rows": len(places), "cards": cards, "verdicts": verdicts, "link": link}
    stages: dict[str, list] = {}
    for side, version in enumerate((before, after)):
        for stage in version.manifest.stages:
            stages.setdefault(stage.name, [None, None])[side] = stage
    settings = differences(before.manifest, after.manifest)
    return visit.render("compare", before=before.manifest, settings=settings, stages=stages, sides=sides)
