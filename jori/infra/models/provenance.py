"""The records by which a later run notices that a model or its server has changed.

Replies are stored under a model's name and revision. OUTPUT/provenance records the weights behind those, so that other
weights under the same name stop the run. It is outside the cache, because finished versions go by the same name.

A refusal is never stored as a reply, but the step cache and finished versions hold the rejections that it caused. Their
keys include the number of times that a server was found fixed, so raising it has the refused requests sent again.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
import xxhash
from pydantic import BaseModel, ValidationError

from jori.infra import storage
from jori.infra.concurrency import in_store
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.models.roles import identity
from jori.infra.models.service import HttpReplica
from jori.schemas.models import Models, Role

FOLDER = "provenance"
# What a server says cannot be compared with what files hold, and a model may move from one to the other.
Kind = Literal["served", "files"]
_SAMPLE_BYTES, _SAMPLES_WITHOUT_HEADER, _MAX_HEADER_BYTES = 1024, 1024, 100 << 20


async def served_weights(replica: HttpReplica, name: str) -> str | None:
    """None if the server does not say, as hosted APIs do not, or does not answer."""
    cards = _entries((await replica.list_models()).content, "data")
    by_id = {str(card.get("id")): card for card in cards}
    card = by_id.get(name) or by_id.get(f"{name}:latest")
    if not card and cards and cards[0].get("owned_by") in ("sglang", "llamacpp"):  # these answer to any name
        card = cards[0]
    if not card:
        return None
    described = await _described(replica, card)
    if described and (base := by_id.get(str(card.get("parent")))):  # a LoRA adapter
        return (base_described := await _described(replica, base)) and f"{described}+{base_described}"
    return described


async def _described(replica: HttpReplica, card: dict[str, Any]) -> str | None:
    if card.get("owned_by") == "sglang" and not card.get("parent"):  # its `root` only repeats the served name
        info = await replica.get_native("model_info") or await replica.get_native("get_model_info")
        version = info.get("weight_version")
        path = _path(info.get("model_path"))
        return f"{path}@{version}" if path and version not in (None, "default") else path
    if card.get("owned_by") == "llamacpp":  # as a router it has no `meta`, and asking for /props would load a model
        if not isinstance(meta := card.get("meta"), dict):
            return _path(card.get("path"))
        path = _path((await replica.get_native("props")).get("model_path"))
        return path and f"{path}:{meta.get('size')}"
    if "root" not in card and ":" in str(card.get("id")):  # Ollama, whose names end in a tag
        tags = _entries(await replica.get_native("api/tags"), "models")
        return next((_path(tag.get("digest")) for tag in tags if tag.get("name") == card["id"]), None)
    return _path(card.get("root"))  # vLLM


def _entries(content: Any, key: str) -> list[dict[str, Any]]:
    listed = content.get(key) if isinstance(content, dict) else None
    return [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []


def _path(value: Any) -> str | None:
    return value.rstrip("/") or None if isinstance(value, str) else None


def file_weights(name: str, revision: str | None) -> str | None:
    """A fingerprint of a model folder, or of the Hub's model in this machine's cache, whatever its path and dates."""
    is_folder = storage.is_remote(name) or os.path.isdir(name)  # noqa: PTH112  Path.is_dir raises on a long name
    folder = storage.absolute(name) if is_folder else _cached_snapshot(name, revision)
    files = storage.list_files(folder, depth=1) if folder else []
    for endings in (".safetensors",), (".gguf", ".bin"):
        if weights := [file for file in files if file.path.endswith(endings)]:
            return fingerprint([(file.size, _sampled(file)) for file in weights])[:16]
    return None


def _cached_snapshot(name: str, revision: str | None) -> str | None:
    with suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return str(Path(config).parent)
    return None


def _sampled(file: storage.File) -> str:
    """A little of every tensor, since fine-tuning may change only a few of them."""
    if storage.is_remote(file.path):
        return file.stamp
    digest, offsets = xxhash.xxh3_128(), list(range(0, file.size, file.size // _SAMPLES_WITHOUT_HEADER + 1))
    with Path(file.path).open("rb", buffering=0) as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # it is no safetensors file
            header = orjson.loads(stream.read(header_bytes if header_bytes < _MAX_HEADER_BYTES else 0))
            spans = [tensor["data_offsets"] for key, tensor in header.items() if key != "__metadata__"]
            offsets = sorted(8 + header_bytes + max(start, (start + end - _SAMPLE_BYTES) // 2) for start, end in spans)
        for offset in offsets:
            digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()


class Provenance(NamedTuple):
    output: str
    models: Models
    scope: str = ""  # for replies of the role `default` that are used only until a run finishes

    def _path(self, name: str, role: Role, kind: Kind) -> str:
        key = fingerprint(identity(role)[:2], self.scope if name == "default" else "")
        return f"{self.output}/{FOLDER}/{key}-{kind}.json"

    def recorded(self, name: str, role: Role, kind: Kind) -> set[str]:
        path = self._path(name, role, kind)
        return set(orjson.loads(storage.read(path))["weights"]) if storage.stat(path) else set()

    def check(self, name: str, role: Role, kind: Kind, found: Collection[str | None], record: bool) -> None:
        """`name` is that of the role, or of a section such as `detector`. `found` has an entry per replica."""
        if not (present := set(filter(None, found))):
            return
        recorded = self.recorded(name, role, kind)
        declared = {
            path.rstrip("/") for path in (*self.models.same_weights, *[role.name or ""] * bool(role.replies_of))
        }
        unknown = sorted(present - recorded - declared)
        if unknown and (recorded or len(unknown) > 1):
            raise UserError(self._conflict(name, role, sorted(recorded), unknown, kind))
        if record and not present <= recorded:
            content = {"model": identity(role)[0], "revision": role.revision, "weights": sorted(recorded | present)}
            storage.write(self._path(name, role, kind), orjson.dumps(content, option=orjson.OPT_INDENT_2))

    def _conflict(self, name: str, role: Role, recorded: list[str], unknown: list[str], kind: Kind) -> str:
        same = shlex.quote("models.same_weights=" + orjson.dumps([*self.models.same_weights, *unknown]).decode())
        if not recorded:
            return (
                f"The replicas serve different weights as {role.name}: {', '.join(unknown)}. Give them the "
                f"same model or, if these are copies of the same weights, add --set {same}"
            )
        configured: Role | None = getattr(self.models, name, None)
        is_inherited = configured and not (configured.name or configured.url)
        section = "models.default" if is_inherited else f"models.{name}" if configured else name
        now = "it is now served from" if kind == "served" else "its files now have the fingerprint"
        return (
            f"The replies that {self.output} stores for {role.name} came from the weights "
            f"{', '.join(recorded)}, but {now} {', '.join(unknown)}. If these are other weights, set "
            f"{section}.revision to a new value, such as their commit, and the model is asked again. If they are the "
            f"same weights, the stored replies are kept with --set {same}"
        )


REFUSALS_FOLDER = "cache/refused"
_SAMPLES_PER_CAUSE = 3


class Refusal(BaseModel):
    role: str
    model: str  # the fingerprint of its identity
    vllm_args: list[str]
    topic: str
    key: str  # under which its reply would be stored
    max_tokens: int
    body: dict[str, Any]


class RefusalSampler:
    """Keeps the smallest refused requests of each cause, which are the first to pass a raised limit."""

    def __init__(self, output: str) -> None:
        self._output = output
        self._sizes: dict[str, list[int]] = defaultdict(list)

    async def add(self, purpose: str, reason: str, **fields: Any) -> None:
        """Takes the fields of a Refusal, whose body may hold JSON that is already encoded."""
        cause, content = fingerprint(fields["role"], purpose, reason), orjson.dumps(fields)
        sizes = self._sizes[cause]
        if len(sizes) < _SAMPLES_PER_CAUSE:
            sizes.append(len(content))
            slot = len(sizes) - 1
        elif len(content) < max(sizes):
            sizes[slot := sizes.index(max(sizes))] = len(content)
        else:
            return
        await in_store(self._output, storage.write, f"{self._output}/{REFUSALS_FOLDER}/{cause}-{slot}.json", content)


def stored_refusals(output: str) -> Iterator[tuple[str, Refusal]]:
    """Each with its path."""
    for file in storage.list_files(f"{output}/{REFUSALS_FOLDER}"):
        with suppress(FileNotFoundError, ValidationError):
            yield file.path, Refusal.model_validate_json(storage.read(file.path))


def forget_refusals(output: str, topics: Collection[str]) -> None:
    storage.delete([path for path, refusal in stored_refusals(output) if refusal.topic in topics])


def _counter(output: str) -> str:
    return f"{output}/{FOLDER}/times_mended"


def times_mended(output: str) -> int:
    return int(storage.read(_counter(output))) if storage.stat(_counter(output)) else 0


def note_server_fixed(output: str) -> None:
    storage.write(_counter(output), b"%d" % (times_mended(output) + 1))
    storage.delete_folder(f"{output}/{REFUSALS_FOLDER}")
