"""torch.distributed.checkpoint on jori's storage, so that ranks share nothing but the store."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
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
from jori.infra.runner import batches

_FILE_BYTES = 256 << 20
_INDEX = "index.pickle"


def _done(result: Any) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


class _InFolder:
    """The hooks that need do nothing."""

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
        metadata.storage_data = {result.index: result.storage_data for own in results for result in own}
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
