"""What comes before the steps of the reasoning flow: finding and checking the input, and warming up workers."""

from importlib import import_module

from jori.infra.extras import check_torch
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.engine.models import check_servers_for_new_input
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import peek_at_source
from jori.tasks.recipes.reasoning.reading import reading_recipe
from jori.tasks.recipes.reasoning.setup import set_up
from jori.tasks.recipes.reasoning.sources import find_photo_files

__all__ = ["check_input", "find", "warm_up"]

find = find_photo_files


def check_input(run: Run[ReasoningSettings]) -> None:
    setup = set_up(run.settings)
    if run.settings.dedup.max_similarity is not None or run.settings.measures.images:
        check_torch("The embedder")
    peek_at_source(run, reading_recipe(run), even_unchanged=True)
    check_servers_for_new_input(run, setup.roles)


def warm_up() -> None:
    import_module("jori.tasks.recipes.reasoning.version")  # and with it all that a worker will need
