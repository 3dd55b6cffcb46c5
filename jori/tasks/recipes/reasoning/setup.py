"""The models and prompts of a reasoning run."""

from pathlib import Path
from typing import Any, NamedTuple

from jori.infra.models.roles import choose_roles, identities
from jori.schemas.models import Role
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.data.prompts import Prompts, load_prompts

PROMPTS = Path(__file__).with_name("prompts")


class Setup(NamedTuple):
    settings: ReasoningSettings
    roles: dict[str, Role]
    prompts: Prompts

    @property
    def depends_on(self) -> Any:
        """What the rows depend on, besides the settings."""
        return identities(self.roles), self.settings.models.retry_key, self.prompts


def set_up(settings: ReasoningSettings) -> Setup:
    models = settings.models
    # Where every image has a dense caption, no captioner is needed; if one turns out to be, it is asked for then.
    captioner = ["captioner"] * bool(models.captioner.url or models.default.url)
    roles = choose_roles(models, [*captioner, "writer", "solver", "thinker"])
    return Setup(settings, roles, load_prompts(PROMPTS, settings.prompts))
