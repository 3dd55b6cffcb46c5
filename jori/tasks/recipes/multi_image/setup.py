"""The optional verifier of the multi-image flow, and its prompts."""

from pathlib import Path
from typing import NamedTuple

from jori.infra.models.roles import choose_roles, is_named
from jori.schemas.models import Role
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.data.prompts import Prompts, load_prompts

PROMPTS = Path(__file__).with_name("prompts")


class Setup(NamedTuple):
    settings: MultiImageSettings
    roles: dict[str, Role]  # empty without a verifier
    prompts: Prompts


def set_up(settings: MultiImageSettings) -> Setup:
    roles = choose_roles(settings.models, ["verifier"] if is_named(settings.models, "verifier") else [])
    return Setup(settings, roles, load_prompts(PROMPTS, settings.prompts))
