"""Drop empty screenshots, and the GUI labels that two grounding models do not bear out."""

from jori.flows.skeleton import committing, step
from jori.infra import versions
from jori.schemas.gui import GuiSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.row_groups import group_rows
from jori.tasks.engine.run import Run
from jori.tasks.recipes.gui.cross_check import cross_check
from jori.tasks.recipes.gui.label_check import check_labels
from jori.tasks.recipes.gui.predictions import find_predictions, join_predictions
from jori.tasks.recipes.gui.reading import read_samples
from jori.tasks.recipes.gui.screens import gather_screens
from jori.tasks.recipes.gui.setup import set_up
from jori.tasks.recipes.gui.version import seal_samples, version_of
from jori.tasks.recipes.gui.write import write_samples

_ROWS_A_FILE = 50_000


@committing
def make_version(run: Run[GuiSettings]) -> Manifest:
    setup = set_up(run.settings)
    measured = step(read_samples, run)
    groups = step(group_rows, run, measured, _ROWS_A_FILE)
    predictions = find_predictions(run, setup)
    joined = step(join_predictions, run, setup, predictions, groups)
    partitions = step(gather_screens, run, setup, groups, measured.fresh, joined)
    version = version_of(run, setup, predictions, partitions)
    if made := versions.finished(run.output, version):
        return made
    checked = step(cross_check, run, setup, groups, partitions)
    step(check_labels, run, measured, groups, checked.decisions)
    written = step(write_samples, run, setup, version, groups, checked)
    return step(seal_samples, run, setup, version, measured, written)
