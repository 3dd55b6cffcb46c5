"""What comes before the steps of the gui flow: finding and checking the input, and warming up workers."""

from jori.schemas.gui import GuiSettings
from jori.tasks.engine.models import check_servers_for_new_input
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import peek_at_source
from jori.tasks.recipes.gui.predictions import find_predictions
from jori.tasks.recipes.gui.reading import reading_recipe
from jori.tasks.recipes.gui.screenshot import warm_up
from jori.tasks.recipes.gui.setup import set_up
from jori.tasks.recipes.gui.sources import find_datasets

__all__ = ["check_input", "find", "warm_up"]

find = find_datasets


def check_input(run: Run[GuiSettings]) -> None:
    setup = set_up(run.settings)
    find_predictions(run, setup)
    peek_at_source(run, reading_recipe(run), even_unchanged=True)
    check_servers_for_new_input(run, setup.roles)
