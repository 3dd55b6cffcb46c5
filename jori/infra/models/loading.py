"""Loads a transformers model, from the cache if it can, and refuses broken weights. It needs the extra `all`."""

import fcntl
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.local_folders import cache_folder

Options = dict[str, Any]  # for each from_pretrained
Loaded = TypeVar("Loaded")
_DOWNLOAD_BYTES = 64 << 20


def load(
    name: str, revision: str | None, from_pretrained: Callable[[str, Options], tuple[Any, Any]]
) -> tuple[Any, Any]:
    """What `from_pretrained` gives: whatever prepares the model's input, and the model, here moved to its device."""
    torch.set_num_threads(_usable_cores())  # Ray sets OMP_NUM_THREADS=1
    processor, model = cached_first(name, revision, from_pretrained)
    return processor, _on_freest_gpu(model) if torch.cuda.is_available() else model


def cached_first(name: str, revision: str | None, from_pretrained: Callable[[str, Options], Loaded]) -> Loaded:
    """The Hub is asked only for what the cache lacks."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"revision": revision, "trust_remote_code": False}
    try:
        try:
            return from_pretrained(name, options | {"local_files_only": True})
        except (OSError, ValueError):  # not in the cache, or not all of it
            return from_pretrained(name, options | {"local_files_only": False})
    except (OSError, ValueError, ImportError) as error:
        described = f"{name} at revision {revision}" if revision else name
        raise UserError(f"Cannot load the model {described}: {_why_not(error)}.") from error


def processor_class(config: Any) -> Any:
    """Many processors also load one for video, which needs torchvision and would never be used."""
    whole: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if whole is None or "video_processor" not in whole.get_attributes():
        return transformers.AutoProcessor
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    lenient: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})

    def from_dict(loaded: dict[str, Any], **options: Any) -> Any:
        return lenient.from_dict(loaded | {"video_processor": None}, **options)

    methods = {"get_attributes": staticmethod(lambda: parts), "from_dict": staticmethod(from_dict)}
    return type(whole.__name__, (whole,), methods)


def _on_freest_gpu(model: Any) -> Any:
    # Copies start together. They take turns by a lock on this file, or all would find the same GPU the freest.
    with Path(__file__).open("rb") as turn:
        with suppress(OSError):  # some network file systems have no such locks
            fcntl.flock(turn, fcntl.LOCK_EX)
        gpu = max(range(torch.cuda.device_count()), key=lambda gpu: torch.cuda.mem_get_info(gpu)[0])
        torch.cuda.set_device(gpu)
        return model.to(f"cuda:{gpu}")


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container sees all of its host's cores, and may have a quota of fewer
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _why_not(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, RevisionNotFoundError):
            return "the Hugging Face Hub has no such revision of it"
        if isinstance(cause, RepositoryNotFoundError | HFValidationError):
            return "it is not a folder, and the Hugging Face Hub has no such model or wants HF_TOKEN for it"
        if isinstance(cause, LocalEntryNotFoundError):
            return "it is not a folder or in the local cache, and the Hugging Face Hub did not supply it"
        cause = cause.__cause__
    return re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".")


def local_copy(source: str, stamp: str, skipped_endings: tuple[str, ...] = ()) -> str:
    """Of an s3:// folder, known by its files' stamp. Of a node's processes, one downloads it while the others wait."""
    folder = cache_folder() / "models" / stamp
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for file in storage.list_files(source, lambda name: not name.endswith(skipped_endings), depth=1):
            if not (target := folder / file.path.rpartition("/")[2]).exists():
                with storage.open_file(file) as original, (folder / ".partial").open("wb") as copy:
                    shutil.copyfileobj(original, copy, _DOWNLOAD_BYTES)
                (folder / ".partial").replace(target)
    return str(folder)


def not_finite(model: str, what: str) -> UserError:
    return UserError(
        f"The model {model} is broken: {what} NaN or infinite. Its training has most likely diverged, so take an "
        "earlier checkpoint, or train again with a lower learning rate."
    )


def check_weights(model: str, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            # The extremes carry any NaN, and take no memory. Eight-bit floats have no kernel for them.
            extremes = torch.aminmax(tensor.detach() if tensor.element_size() > 1 else tensor.to(torch.bfloat16))
            if not all(extreme.isfinite() for extreme in extremes):
                raise not_finite(model, f"weights of {name} are")


def stored_tensors(folder: str) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(Path(folder).glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118  it is no dict
        except SafetensorError as error:
            raise UserError(f"Cannot read the weights in {path}: {error}.") from None
