from prefect import flow

from jori.flows.skeleton import announce, curation, step
from jori.infra import versions
from jori.schemas.gui import GuiSettings
from jori.schemas.manifest import Manifest
from jori.tasks.gui.cross_check import cross_check
from jori.tasks.gui.predictions import join_predictions
from jori.tasks.gui.screens import gather_screens
from jori.tasks.gui.setup import set_up
from jori.tasks.gui.sources import find_datasets
from jori.tasks.gui.version import read_samples, samples_version, seal_samples
from jori.tasks.gui.write import write_samples
from jori.tasks.publish import commit
from jori.tasks.row_groups import group_rows
from jori.tasks.run import Run

_ROWS_A_FILE = 50_000


@flow(name="gui", persist_result=False)
def gui(source: str, output: str, settings: GuiSettings) -> Manifest:
    """Drop empty screenshots, and the GUI labels that two grounding models do not bear out."""
    with curation("gui", source, output, settings, find_datasets) as run:
        return announce(run.output, make_version(run))


def make_version(run: Run[GuiSettings]) -> Manifest:
    setup = set_up(run.settings)
    measured = step(read_samples, run)
    groups = step(group_rows, run, measured, _ROWS_A_FILE)
    predictions = step(join_predictions, run, setup, groups)
    partitions = step(gather_screens, run, setup, groups, measured.fresh, predictions)
    version = samples_version(run, setup, partitions)
    manifest = versions.finished(run.output, version)
    if manifest is None:
        checked = step(cross_check, run, setup, groups, partitions)
        written = step(write_samples, run, setup, version, groups, checked)
        manifest = step(seal_samples, run, setup, version, measured, written)
    return step(commit, run, manifest)
