"""The model to score: what its replies depend on, and what its files say of it."""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from jori.infra import storage
from jori.infra.errors import check_torch
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import choose_roles, identities, is_named
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.models import EMBEDDED, VLLM, Role
from jori.tasks.training.history import read_notes, read_object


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


def find_model(settings: EvaluateSettings, other_roles: Sequence[str] = ()) -> Model:
    """Reads no weights."""
    models = settings.models
    for name in ("default", *other_roles):
        if (role := getattr(models, name)).name and not role.url:
            models = models.model_copy(update={name: role.model_copy(update={"url": EMBEDDED})})
    model = Model(choose_roles(models, ["default", *["extractor"] * is_named(models, "extractor"), *other_roles]))
    name, revision = model.name, model.role.revision
    if model.is_server:  # it may serve a checkpoint under the name of its folder
        return model._replace(notes=read_notes(name) if name.startswith("/") else {})

    check_torch("A checkpoint or a model name")
    from jori.tasks.training.models import locate_model

    files, config = locate_model(name, revision)
    role = model.role.model_copy(update={"name": files.name, "revision": files.stamp or files.revision})
    family, notes = read_object(config).get("model_type"), read_notes(config.rpartition("/")[0])
    return Model(model.roles | {"default": role}, bool(files.stamp), family, notes)


def loadable_roles(model: Model) -> dict[str, Role]:
    """vLLM starts on this machine, and needs a copy of a checkpoint that is on S3. An actor fetches its own."""
    if model.role.url != VLLM or not storage.is_remote(model.name):
        return model.roles
    from jori.infra.models.embedded import local_copy

    folder = local_copy(model.name, model.role.revision or "")
    return model.roles | {"default": model.role.model_copy(update={"name": folder})}


def check_checkpoint(model: Model) -> None:
    """From its files, since vLLM loads NaN weights without a word, and stored replies need no model at all."""
    folder = loadable_roles(model)["default"].name or ""
    if model.is_folder and not storage.is_remote(folder):
        from jori.infra.models.loading import check_weights, stored_tensors

        check_weights(model.name, stored_tensors(folder))


def _reply_scope_file(output: str, model: Model, limit: int | None) -> str:
    return f"{output}/cache/unfinished/{fingerprint(identities(model.roles), limit)}"


def begin_reply_scope(output: str, model: Model, limit: int | None) -> str:
    """A server's weights can change under one name. Its replies go by a token that lasts until a run finishes."""
    if model.role.revision:
        return ""
    path = _reply_scope_file(output, model, limit)
    storage.swap(path, uuid.uuid4().hex.encode(), None)
    return storage.read(path).decode()


def end_reply_scope(output: str, model: Model, limit: int | None) -> None:
    if storage.stat(path := _reply_scope_file(output, model, limit)):
        storage.delete([path])
