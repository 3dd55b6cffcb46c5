"""The recipe's stages and thresholds, in the order in which they are applied."""

from jori.schemas.gui import GuiSettings
from jori.tasks.engine.rules import Rule

STAGES = ("read", "screenshot", "label", "cross_check", "balance")


def all_rules(settings: GuiSettings) -> list[Rule]:
    check = settings.cross_check
    return [
        Rule("screenshot.min_std", "std", "low_std", settings.screenshot.min_std),
        Rule("screenshot.min_entropy", "entropy", "low_entropy", settings.screenshot.min_entropy),
        Rule("cross_check.distance", "distance", "type_d", check.distance if check.enabled else None),
    ]
