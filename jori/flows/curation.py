"""The flow of every recipe, built in or a plugin's."""

from jori.flows.skeleton import committing, step
from jori.schemas.manifest import Manifest
from jori.tasks.engine.run import Run


@committing
def make_version(run: Run) -> Manifest:
    run.step = step
    return run.recipe.steps(run)
