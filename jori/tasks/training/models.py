"""The model that a run starts from, and the one that it leaves."""

import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
import safetensors.torch
import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.loading import Options, cached_first, local_copy
from jori.infra.runner import batches
from jori.schemas.train import TrainSettings
from jori.tasks.training.families import check_path
from jori.tasks.training.history import KEYS_FILE, NOTES_FILE, all_keys
from jori.tasks.training.job import Job, ModelFiles

if TYPE_CHECKING:
    from jori.tasks.training.data.encoder import Encoder
    from jori.tasks.training.learner import Learner

_FILE_BYTES = 2 << 30
_LAYER = re.compile(r"(?<=\d\.).*")  # what follows a layer's number in the name of a weight
_WEIGHT_FILES = (".safetensors", ".bin")
_CHOICES = (
    "Name the model to train with --set model=NAME: Qwen/Qwen3-VL-4B-Instruct, HuggingFaceTB/SmolVLM-256M-Instruct "
    "(small enough for a CPU) or another image-text model that transformers loads, a folder with one of them, or the "
    "OUTPUT of an earlier training run."
)


def model_folder(version: str) -> str:
    """Relative to OUTPUT."""
    return f"versions/{version}/model"


def trained_version(model: ModelFiles) -> list[tuple[str, str]]:
    """The OUTPUT and the version that hold it, if it is a training run's."""
    return re.findall(f"^(.+)/{model_folder(f'([0-9a-f]{{{versions.ID_LENGTH}}})')}$", model.name)


def resolve_model(settings: TrainSettings) -> ModelFiles:
    """Finds the model and checks that it can be trained. Reads no weights."""
    if not settings.model:
        raise UserError(_CHOICES)
    model, config_file = locate_model(settings.model, settings.revision)
    if model.stamp and settings.revision:
        raise UserError(
            f"revision is for a model on the Hugging Face Hub, and {storage.absolute(settings.model)} is a folder."
        )
    _check_trainable(model.name, config_file, settings)
    return model


def locate_model(name: str, revision: str | None) -> tuple[ModelFiles, str]:
    """In a form that means the same weights on every node and on a later day; and its config.json."""
    if "://" not in name and not name.startswith(("/", ".", "~")) and not Path(name).exists():
        file = cached_first(name, revision, _config_file)
        return ModelFiles(name=name, revision=Path(file).parent.name), file  # the cache names a snapshot by its commit

    folder = storage.absolute(name)
    if not storage.stat(f"{folder}/config.json") and (head := versions.read_head(folder)):
        if not head.manifest.training:
            raise UserError(f"The model {folder} is an output of the {head.manifest.flow} flow, not of train.")
        folder = f"{folder}/{head.manifest.training.model}"
    names = [file.path.rpartition("/")[2] for file in _files(folder)]
    if "config.json" not in names:
        raise UserError(f"The model {folder} is not a folder with a config.json, or a finished training run's OUTPUT.")
    if not any(name.endswith(_WEIGHT_FILES) for name in names):
        raise UserError(f"The model {folder} has no weights: no .safetensors file is in it.")
    return ModelFiles(name=folder, stamp=folder_stamp(folder)), f"{folder}/config.json"


def _config_file(name: str, options: Options) -> str:
    return str(transformers.utils.cached_file(name, "config.json", **options))


def _check_trainable(name: str, config_file: str, settings: TrainSettings) -> None:
    try:
        config = transformers.AutoConfig.for_model(**orjson.loads(storage.read(config_file)))
    except (ValueError, TypeError):
        raise UserError(f"The config.json of {name} describes no model that transformers knows. {_CHOICES}") from None
    check_path(config, settings)
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{name} is quantised, and jori trains only full weights. Name the model that it was made from."
        )


def _files(folder: str) -> list[storage.File]:
    return storage.list_files(folder, depth=1)


def folder_stamp(folder: str) -> str:
    return fingerprint([(file.path, file.stamp) for file in _files(folder)])


def notes_folder(model: ModelFiles) -> str | None:
    """Where its jori.json is, if jori trained it. One that was uploaded to the Hub has it there."""
    if model.stamp:
        return model.name if storage.stat(f"{model.name}/{NOTES_FILE}") else None
    lenient = dict.fromkeys(("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"), False)
    if not (file := transformers.utils.cached_file(model.name, NOTES_FILE, revision=model.revision, **lenient)):
        return None
    transformers.utils.cached_file(model.name, KEYS_FILE, revision=model.revision, **lenient)
    return str(Path(file).parent)


def local_folder_or_name(model: ModelFiles, weights: bool = True) -> str:
    """What `from_pretrained` takes."""
    if not storage.is_remote(model.name):
        return model.name
    return local_copy(model.name, model.stamp or folder_stamp(model.name), () if weights else _WEIGHT_FILES)


def load_weights(model: ModelFiles) -> transformers.PreTrainedModel:
    def from_pretrained(name: str, options: Options) -> transformers.PreTrainedModel:
        auto = transformers.AutoModelForImageTextToText
        # Or `train()` on a GPU would download kernels from the Hub, and put them inside the layers that jori compiles.
        return auto.from_pretrained(name, dtype="auto", use_kernels=False, **options)  # with SDPA, if the model has it

    try:
        return cached_first(local_folder_or_name(model), model.revision, from_pretrained)
    except safetensors.SafetensorError as error:
        raise UserError(f"The weights of {model.name} are damaged: {error}.") from None


def save_model(job: Job, learner: "Learner", encoder: "Encoder") -> None:
    """Every rank calls it."""
    folder = f"{job.output}/{model_folder(job.version)}"
    save_weights(learner, folder)
    if learner.mesh.rank == 0:
        _save_descriptions(job, learner, encoder, folder)
    torch.distributed.barrier()


def base_weights(learner: "Learner") -> list[tuple[str, Tensor]]:
    """A tied weight is listed once, under the name that transformers ties the other to."""
    return [(name, weight) for name, weight in learner.model.named_parameters() if ".lora_" not in name]


@torch.no_grad()
def save_weights(learner: "Learner", folder: str) -> None:
    """Every rank calls it. Rank 0 holds and writes one file's weights at a time."""
    model = learner.model
    # A layer stays in one file, since the makers' files may have several of its weights as one.
    layers = [
        list(layer) for _, layer in itertools.groupby(base_weights(learner), lambda named: _LAYER.sub("", named[0]))
    ]
    filled = batches(
        layers, lambda layer: sum(weight.numel() for _, weight in layer) * learner.dtype.itemsize, _FILE_BYTES
    )
    groups = [list(itertools.chain(*file)) for file in filled]
    places, size = dict[str, str](), 0
    for number, group in enumerate(groups, 1):
        weights = {name: whole.cpu() for name, whole in merged_weights(learner, group) if learner.mesh.rank == 0}
        if weights:
            weights |= _stored_buffers(model) if number == 1 else {}
            weights = _as_published(model, weights)
            file = f"model-{number:05}-of-{len(groups):05}.safetensors"
            storage.write(f"{folder}/{file}", safetensors.torch.save(weights, {"format": "pt"}))
            places |= dict.fromkeys(weights, file)
            size += sum(weight.nbytes for weight in weights.values())
    if learner.mesh.rank == 0:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        storage.write(f"{folder}/model.safetensors.index.json", orjson.dumps(index, option=orjson.OPT_INDENT_2))


def _stored_buffers(model: Any) -> dict[str, Tensor]:
    """Such as a batch norm's statistics."""
    return {
        f"{path}.{name}".lstrip("."): buffer.to("cpu", copy=True)
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def _as_published(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the names and layouts of the makers' files, which vLLM expects."""
    weights = revert_weight_conversion(model, weights)
    for name, weight in weights.items():
        # transformers transposes these as it loads them, unless they are square, but not back as it saves them.
        is_expert = model.config.model_type == "qwen3_vl_moe" and ".experts." in name
        if is_expert and weight.shape == model.get_parameter(name).shape and weight.shape[1] != weight.shape[2]:
            weight = weight.mT
        weights[name] = weight.contiguous()
    return weights


def merged_weights(learner: "Learner", weights: list[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Whole on every rank, and with their adapters."""
    for name, weight in weights:
        whole = _whole(weight)
        if name.endswith(".base_layer.weight"):
            layer = learner.model.get_submodule(name.removesuffix(".base_layer.weight"))
            down, up = (_whole(half["default"].weight).float() for half in (layer.lora_A, layer.lora_B))
            whole = torch.addmm(whole.float(), up, down, alpha=layer.scaling["default"])
        yield name.replace(".base_layer.", "."), whole.to(learner.dtype).contiguous()


def _whole(weight: Tensor) -> Tensor:
    return weight.full_tensor() if isinstance(weight, DTensor) else weight.detach()


def _save_descriptions(job: Job, learner: "Learner", encoder: "Encoder", folder: str) -> None:
    config = learner.model.config
    for part in (config, config.get_text_config(), getattr(config, "vision_config", None) or config):
        part.dtype = learner.dtype
    notes: dict[str, Any] = {
        "version": job.version,
        "base_model": job.model.name,
        "base_revision": job.model.revision,
        "coordinates": encoder.coordinates,
        "held_out": {"share": job.plan.held_out.share, "seed": job.plan.split.seed},
        "datasets": job.plan.model_dump(mode="json")["datasets"],
    }
    if job.plan.split_by == "content":  # a run that an earlier jori began has not kept its keys
        earlier = [dataset.model_dump(mode="json") for dataset in job.earlier_datasets]
        notes |= {"earlier_datasets": earlier, "all_rows_known": job.plan.knows_earlier_rows}
        all_keys(job).write(f"{folder}/{KEYS_FILE}")
    with tempfile.TemporaryDirectory() as local:
        config.save_pretrained(local)
        # Its own save_pretrained refuses the slightly inconsistent settings that some makers ship.
        learner.model.generation_config.to_json_file(f"{local}/generation_config.json")
        encoder.save(local)
        for file in storage.list_files(local):
            storage.write(folder + file.path.removeprefix(local), storage.read(file.path))
    storage.write(f"{folder}/{NOTES_FILE}", orjson.dumps(notes, option=orjson.OPT_INDENT_2))
