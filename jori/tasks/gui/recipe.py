"""What comes before the steps of the gui flow: finding and checking the input, and warming up workers."""

from jori.schemas.gui import GuiSettings
from jori.tasks.asking import check_servers_for_new_input
from jori.tasks.gui.predictions import find_predictions
from jori.tasks.gui.reading import reading_recipe
from jori.tasks.gui.screenshot import warm_up
from jori.tasks.gui.setup import set_up
from jori.tasks.gui.sources import find_datasets
from jori.tasks.run import Run
from jori.tasks.shards import peek_at_source

__all__ = ["check_input", "find", "warm_up"]

find = find_datasets


def check_input(run: Run[GuiSettings]) -> None:
    setup = set_up(run.settings)
    find_predictions(run, setup)
    peek_at_source(run, reading_recipe(run), even_unchanged=True)
    check_servers_for_new_input(run, setup.roles)
