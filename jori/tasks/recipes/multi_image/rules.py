"""The recipe's stages and thresholds, in the order in which they are applied."""

from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.engine.rules import Rule

STAGES = {"read": "rows", "images": "rows", "twin": "twins"}


def all_rules(settings: MultiImageSettings) -> list[Rule]:
    """No threshold decides anything in this flow."""
    return []
