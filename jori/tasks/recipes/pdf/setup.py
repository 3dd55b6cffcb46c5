"""The models and prompts of the pdf and benchmark flows."""

from pathlib import Path
from typing import NamedTuple

from jori.infra.models.roles import choose_roles
from jori.schemas.models import Role
from jori.schemas.pdf import DocumentSettings
from jori.tasks.data.prompts import Prompts, load_prompts
from jori.tasks.recipes.pdf.exclusion import benchmark_pages

PROMPTS = Path(__file__).with_name("prompts")


class Setup(NamedTuple):
    """Read once a run, so that a prompt that is edited meanwhile changes nothing."""

    settings: DocumentSettings
    roles: dict[str, Role]
    prompts: Prompts
    benchmarks: tuple[str, ...]  # the files of the pages to exclude


def roles_of(settings: DocumentSettings) -> dict[str, Role]:
    return choose_roles(settings.models, ("reader", "writer", "verifier"))


def set_up(settings: DocumentSettings) -> Setup:
    return Setup(
        settings, roles_of(settings), load_prompts(PROMPTS, settings.prompts), benchmark_pages(settings.exclude)
    )
