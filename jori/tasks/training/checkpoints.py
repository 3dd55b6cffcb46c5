"""OUTPUT/checkpoints/<version>/<step>/: the trained weights, the optimiser state and the data cursors.

Tensors go through torch.distributed.checkpoint on jori's storage, so that ranks share nothing but the store.
"""

import io
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard._utils import narrow_tensor_by_index
from torch.distributed.checkpoint import (
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from jori.infra import storage
from jori.infra.errors import RunError
from jori.infra.runner import batches
from jori.tasks.training.job import Job, Progress
from jori.tasks.training.learner import Learner

_FILE_BYTES = 256 << 20
_INDEX = "index.pickle"


def _done(result: Any) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


class _InFolder:
    """The storage hooks of torch.distributed.checkpoint that have nothing to do."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


class TensorWriter(_InFolder, StorageWriter):
    """`commit` is called on rank 0 once all is stored, and its failure is every rank's."""

    def __init__(self, folder: str, commit: Callable[[], None]) -> None:
        super().__init__(folder)
        self.commit = commit

    def set_up_storage_writer(self, is_coordinator: bool, *_: Any, **__: Any) -> None:
        pass

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future:
        results = []
        for number, items in enumerate(batches(plan.items, lambda item: item.tensor_storage_size() or 0, _FILE_BYTES)):
            name, content = f"{torch.distributed.get_rank():05}-{number:05}.tensors", io.BytesIO()
            for item in items:
                start, tensor = content.tell(), planner.resolve_data(item)
                assert isinstance(tensor, torch.Tensor)
                torch.save(tensor.to("cpu", copy=True), content)  # a view would be saved with all that it is part of
                length = content.tell() - start
                results.append(WriteResult(item.index, length, (name, start, length)))
            storage.write(f"{self.folder}/{name}", content.getbuffer())
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {
            result.index: result.storage_data for rank_results in results for result in rank_results
        }
        storage.write(f"{self.folder}/{_INDEX}", pickle.dumps(metadata))
        self.commit()


class TensorReader(_InFolder, StorageReader):
    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return pickle.loads(storage.read(f"{self.folder}/{_INDEX}"))

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *_: Any, **__: Any) -> None:
        self.places = metadata.storage_data

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future:
        for item in plan.items:
            name, start, length = self.places[item.storage_index]
            stored = torch.load(io.BytesIO(storage.read(f"{self.folder}/{name}", start, length)), weights_only=True)
            target = planner.resolve_tensor(item).detach()
            target.copy_(narrow_tensor_by_index(stored, item.storage_offsets, item.lengths))
            planner.commit_tensor(item, target)
        return _done(None)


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
        all_lanes = {lane: state for rank_lanes in gathered for lane, state in rank_lanes.items()}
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
