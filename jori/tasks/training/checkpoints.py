"""OUTPUT/checkpoints/<version>/<step>/: the trained weights, the optimiser's moments and the place in the data."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from jori.infra import storage
from jori.infra.errors import RunError
from jori.tasks.training.job import Job, Progress
from jori.tasks.training.learner import Learner
from jori.tasks.training.tensor_store import TensorReader, TensorWriter

# Written last and deleted first, so a checkpoint that has it is whole.
_PROGRESS = "progress.json"
_LANES = "lanes.pickle"


def _holding(job: Job, name: str) -> list[str]:
    """The checkpoints that have a file of such a name, oldest first."""
    files = storage.list_files(job.checkpoint_folder, lambda path: bool(re.fullmatch(rf"\d+/{name}", path)))
    return sorted({file.path.rpartition("/")[0] for file in files})


def last_progress(job: Job) -> Progress | None:
    whole = _holding(job, _PROGRESS)
    return Progress.model_validate_json(storage.read(f"{whole[-1]}/{_PROGRESS}")) if whole else None


def _step_folder(job: Job, progress: Progress) -> str:
    return f"{job.checkpoint_folder}/{progress.step:09}"


def save(
    job: Job, learner: Learner, optimiser: torch.optim.Optimizer, progress: Progress, lanes: dict[int, Any]
) -> None:
    """Every rank calls it, with its own lanes."""
    folder, gathered = _step_folder(job, progress), learner.mesh.gathered(lanes)

    def commit() -> None:
        all_lanes = {lane: state for own in gathered for lane, state in own.items()}
        storage.write(f"{folder}/{_LANES}", pickle.dumps(all_lanes))
        storage.write(f"{folder}/{_PROGRESS}", progress.model_dump_json().encode())
        staying = _holding(job, _PROGRESS)[-job.settings.checkpoints.keep :]
        for other in _holding(job, ".+"):
            if other not in staying:
                storage.delete([f"{other}/{_PROGRESS}"])
                storage.delete_folder(other)

    with _first_cause():
        dcp.save(_tensors(learner, optimiser), storage_writer=TensorWriter(folder, commit))


def load(job: Job, learner: Learner, optimiser: torch.optim.Optimizer) -> tuple[Progress, dict[int, Any]] | None:
    """Every rank calls it, on any mesh, and gets all lanes."""
    if not (progress := last_progress(job)):
        return None
    folder = _step_folder(job, progress)
    for group in optimiser.param_groups:
        for weight in group["params"]:
            step = torch.zeros((), device=weight.device if group.get("fused") else "cpu")
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimiser.state[weight] = {"step": step, **moments}
    try:
        with _first_cause():
            lanes = pickle.loads(storage.read(f"{folder}/{_LANES}"))
            dcp.load(_tensors(learner, optimiser), storage_reader=TensorReader(folder))
    except (FileNotFoundError, EOFError, pickle.UnpicklingError) as error:
        raise RunError(
            f"The checkpoint {folder} is damaged ({error}). Delete it to go on from the one before."
        ) from None
    return progress, lanes


def _tensors(learner: Learner, optimiser: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """They share their memory with the originals, so that loading fills those."""
    return {
        f"{name}:{kind}": tensor.detach()
        for name, weight in learner.named_parameters()
        if weight.requires_grad
        for kind, tensor in {"weight": weight, **optimiser.state[weight]}.items()
    }


@contextmanager
def _first_cause() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as failed:
        raise next(iter(failed.failures.values()))[0] from None
