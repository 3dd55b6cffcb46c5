"""What a training holds while it runs: leases against `jori gc`, and a lock against a second copy of itself."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.locks import folder_lock, lease, new_scratch
from jori.schemas.train import TrainSettings
from jori.tasks.engine.run import leasing_inputs
from jori.tasks.training.preparation import TrainingRun, prepare_training


@contextmanager
def reserved_training(source: str | None, output: str, settings: TrainSettings) -> Iterator[tuple[TrainingRun, str]]:
    """Yields the prepared run, and the file of its lease."""
    output = storage.absolute(output)
    with leasing_inputs(source, settings), ExitStack() as stack:
        # An earlier run must be safe from gc before it is chosen. A new folder is written to only after the checks.
        has_runs = versions.head_to_replace(output, "train") or storage.list_files(f"{output}/checkpoints", depth=2)
        alive = stack.enter_context(lease(output, new_scratch(output))) if has_runs else None
        run = prepare_training(source, output, settings)
        alive = alive or stack.enter_context(lease(output, new_scratch(output)))
        if not run.finished:
            try:
                stack.enter_context(folder_lock(f"{output}/cache/locks/{run.job.version}"))
            except UserError:
                raise UserError(
                    f"Another run is training version {run.job.version} into {output}, and the two would overwrite "
                    "each other's checkpoints. Wait for it, or stop it."
                ) from None
        yield run, alive
