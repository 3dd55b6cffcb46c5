"""How many twins another `share` would give, from a version's signals."""

from collections import Counter

from jori.schemas.manifest import Manifest
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.engine.ledger import Reasons
from jori.tasks.engine.lookup import read_rows
from jori.tasks.engine.pieces import mixed_funnel
from jori.tasks.engine.tune import Forecast, refuse_changes_except


def forecast(output: str, manifest: Manifest, settings: MultiImageSettings) -> Forecast:
    """A row's twin is the same at every share that draws it, so a lower share is exact."""
    before = MultiImageSettings.model_validate(manifest.settings)
    refuse_changes_except(before, settings, "share")
    rows: Reasons = Counter()
    twins: Reasons = Counter()
    undrawn = 0
    for name in manifest.tables["signals"].files:
        for row in read_rows(f"{output}/{name}", ("stage", "reason", "twin", "luck")):
            if not row["twin"]:
                rows[row["stage"], row["reason"]] += 1
                undrawn += row["luck"] is not None and before.share <= row["luck"] < settings.share
            elif row["luck"] < settings.share:
                twins[row["stage"], row["reason"]] += 1

    drawn = twins.total()
    failing = Counter({fate: undrawn * count // drawn for fate, count in twins.items() if fate[0]})
    twins += failing + Counter({(None, None): undrawn - failing.total()})
    stages = mixed_funnel({stage.name: stage.unit for stage in manifest.stages}, {"rows": rows, "twins": twins})
    sentence = f"{undrawn:,} more rows would be drawn. Their twins are taken to fail as often as the {drawn:,} so far."
    return Forecast(stages, [sentence] * bool(undrawn))
