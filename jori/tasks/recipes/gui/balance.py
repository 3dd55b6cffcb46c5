"""Thins the larger domains to the ratios asked for."""

from collections.abc import Mapping

import numpy as np

from jori.schemas.gui import BalanceSettings
from jori.tasks.engine.row_groups import redraw


def balance_draw(draw: int) -> int:
    return redraw(draw, 1)


def allowances(settings: BalanceSettings, counts: Mapping[str, int]) -> dict[str, int]:
    """How many stay in each domain. The scarcest for its weight keeps all that it has."""
    weights = {domain: getattr(settings, domain) for domain in counts if settings.enabled}
    unit = min((counts[domain] / weight for domain, weight in weights.items() if weight), default=0)
    return {domain: min(round(unit * weight), counts[domain]) for domain, weight in weights.items()}


def highest_draws(settings: BalanceSettings, draws: Mapping[str, np.ndarray]) -> dict[str, int]:
    staying = allowances(settings, {domain: len(own) for domain, own in draws.items()})
    return {
        name: int(np.partition(draws[name], count - 1)[count - 1]) if count else -1 for name, count in staying.items()
    }
