"""Gives each group of rows its twins, by way of the verifier if there is one."""

from collections.abc import Sequence
from functools import partial

from jori.schemas.multi_image import MultiImageSettings
from jori.tasks.engine.pieces import Piece, join_pieces, places
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.run import Run
from jori.tasks.recipes.multi_image.replacements import gather_pool
from jori.tasks.recipes.multi_image.setup import Setup
from jori.tasks.recipes.multi_image.tables import TABLES
from jori.tasks.recipes.multi_image.verifier import verify_and_write
from jori.tasks.recipes.multi_image.write import write_group


def write_twins(run: Run[MultiImageSettings], setup: Setup, version: str, groups: Sequence[RowGroup]) -> Piece:
    pool, own = gather_pool(run, groups), places(run, version, [group.name for group in groups])
    if setup.roles:
        pieces = verify_and_write(run, setup, pool, list(zip(groups, own, strict=True)))
    else:
        pieces = run.runner.map("twins", partial(write_group, setup, pool), groups, own)
    return join_pieces(run.output, version, pieces, TABLES)
