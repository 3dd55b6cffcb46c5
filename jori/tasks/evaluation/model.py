"""The model to score: what its replies depend on, and what its files say of it."""

import uuid
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.hosting import check_torch
from jori.infra.models.roles import choose_roles, identities, is_named
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.models import EMBEDDED, Role


class Model(NamedTuple):
    roles: dict[str, Role]  # a folder's revision is the stamp of its files
    is_folder: bool = False
    family: str | None = None  # the model_type of its config
    notes: dict[str, Any] = {}  # noqa: RUF012  its jori.json

    @property
    def role(self) -> Role:
        return self.roles["default"]

    @property
    def name(self) -> str:
        return self.role.name or ""

    @property
    def is_server(self) -> bool:
        return isinstance(self.role.url, list)


def find_model(settings: EvaluateSettings) -> Model:
    """Reads no weights."""
    models = settings.models
    if models.default.name and not models.default.url:
        models = models.model_copy(update={"default": models.default.model_copy(update={"url": EMBEDDED})})
    model = Model(choose_roles(models, ["default", *["extractor"] * is_named(models, "extractor")]))
    name, revision = model.name, model.role.revision
    if model.is_server:  # it may serve a checkpoint under the name of its folder
        return model._replace(notes=read_notes(name) if name.startswith("/") else {})

    check_torch("A checkpoint or a model name")
    from transformers.utils import cached_file

    from jori.infra.models.loading import cached_first
    from jori.tasks.training.models import folder_stamp

    if is_folder := "://" in name or name.startswith(("/", ".", "~")) or Path(name).exists():
        name = folder = _model_folder(storage.absolute(name))
        revision = folder_stamp(folder)
    else:
        config = cached_first(name, revision, lambda name, options: cached_file(name, "config.json", **options))
        folder, revision = (
            str(Path(str(config)).parent),
            Path(str(config)).parent.name,
        )  # a snapshot's name is its commit
    role = model.role.model_copy(update={"name": name, "revision": revision})
    family = _read_object(f"{folder}/config.json").get("model_type")
    return Model(model.roles | {"default": role}, is_folder, family, read_notes(folder))


def _model_folder(folder: str) -> str:
    if not storage.stat(f"{folder}/config.json") and (head := versions.read_head(folder)) and head.manifest.training:
        folder = f"{folder}/{head.manifest.training.model}"
    if not storage.stat(f"{folder}/config.json"):
        raise UserError(f"The model {folder} is not a folder with a config.json, or a finished training run's OUTPUT.")
    return folder


def read_notes(folder: str) -> dict[str, Any]:
    return _read_object(f"{folder}/jori.json") if storage.stat(f"{folder}/jori.json") else {}


def _read_object(path: str) -> dict[str, Any]:
    try:
        return dict(orjson.loads(storage.read(path)))
    except (ValueError, TypeError):
        raise UserError(f"{path} is not a JSON object.") from None


def loadable_roles(model: Model) -> dict[str, Role]:
    """Downloads a checkpoint that is on S3."""
    if not model.is_folder:
        return model.roles
    from jori.tasks.training.job import ModelFiles
    from jori.tasks.training.models import local_folder_or_name

    folder = local_folder_or_name(ModelFiles(name=model.name, stamp=model.role.revision))
    return model.roles | {"default": model.role.model_copy(update={"name": folder})}


def _sitting_file(output: str, model: Model, limit: int | None) -> str:
    return f"{output}/cache/unfinished/{fingerprint(identities(model.roles), limit)}"


def begin_sitting(output: str, model: Model, limit: int | None) -> str:
    """A server's weights can change under one name. Its replies go by a token that lasts until a run finishes."""
    if model.role.revision:
        return ""
    path = _sitting_file(output, model, limit)
    storage.swap(path, uuid.uuid4().hex.encode(), None)
    return storage.read(path).decode()


def end_sitting(output: str, model: Model, limit: int | None) -> None:
    if storage.stat(path := _sitting_file(output, model, limit)):
        storage.delete([path])
