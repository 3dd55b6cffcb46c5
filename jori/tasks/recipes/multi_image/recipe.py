"""What comes before the steps of the multi-image flow: finding and checking the input, and warming up workers."""

from jori.infra.models.hosting import check_installed
from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.data.readers.sources import find_tables
from jori.tasks.engine.models import check_servers_for_new_input
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import peek_at_source
from jori.tasks.recipes.multi_image.reading import RECIPE, warm_up
from jori.tasks.recipes.multi_image.setup import set_up

__all__ = ["check_input", "find", "warm_up"]

find = find_tables


def check_input(run: Run[MultiImageSettings]) -> None:
    roles = set_up(run.settings).roles
    check_installed(roles)
    peek_at_source(run, RECIPE, even_unchanged=False)
    check_servers_for_new_input(run, roles)
