"""The recipe's stages and thresholds, in the order in which they are applied."""

from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.engine.rules import Rule

STAGES = {
    "read": "images",
    "image": "images",
    "objects": "images",
    "caption": "images",
    "questions": "problems",
    "dedup": "problems",
    "compose": "problems",
    "rollouts": "problems",
    "traces": "traces",
}


def all_rules(settings: ReasoningSettings) -> list[Rule]:
    return [
        Rule("dedup.max_similarity", "similarity", "near_duplicate", settings.dedup.max_similarity),
        Rule("compose.min_agreement", "agreement", "inconsistent", settings.compose.min_agreement),
        Rule("rollouts.max_solve_rate", "solve_rate", "too_easy", settings.rollouts.max_solve_rate),
    ]
