"""Immutable versions under OUTPUT, and the manifest that names the current one."""

from typing import NamedTuple

import orjson
from pydantic import ValidationError

from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import FORMAT, Manifest

ID_LENGTH = 16
LAST_USED = "cache/last_used"


class Head(NamedTuple):
    """OUTPUT/manifest.json as a run found it."""

    manifest: Manifest
    content: bytes


def _read(path: str) -> Head | None:
    if not storage.stat(path):
        return None
    content = storage.read(path)
    try:
        if orjson.loads(content)["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer jori. Upgrade to read it.")
        return Head(Manifest.model_validate_json(content), content)
    except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError):
        raise UserError(f"{path} is not a jori manifest. Choose another output folder, or restore it.") from None


def read_head(output: str) -> Head | None:
    return _read(f"{output}/manifest.json")


def manifest_if_output(source: str) -> Manifest | None:
    """None for a file, a glob or any other folder, though it may have a manifest.json of its own."""
    has_manifest = not storage.stat(source) and storage.stat(f"{source}/manifest.json")
    return current(source) if has_manifest and storage.list_files(f"{source}/versions", depth=2) else None


def head_to_replace(output: str, flow: str) -> Head | None:
    """Refuses an output that is not this flow's to write."""
    if storage.stat(output):
        raise UserError(f"The output {output} is a file. Name a folder.")
    head = read_head(output)
    if head and head.manifest.flow != flow:
        raise UserError(f"{output} holds the output of the {head.manifest.flow} flow. Name another folder.")
    return head


def pin(output: str, version: str, why: str) -> None:
    """Keeps `jori gc` away from a version."""
    if not storage.stat(path := f"{output}/pins/{version}") and not storage.list_files(path):
        storage.write(path, f"{why}\n".encode())


def mark_used(output: str, version: str) -> None:
    """`jori gc` counts a version's grace period from its mark's modification time, if that is later than its files'."""
    storage.write(f"{output}/{LAST_USED}/{version}", b"")


def current(output: str) -> Manifest:
    if head := read_head(output):
        return head.manifest
    raise UserError(f"{output} holds no finished jori run: it has no manifest.json.")


def finished(output: str, version: str) -> Manifest | None:
    """The manifest of a version that has all its files."""
    head = _read(f"{output}/versions/{version}/manifest.json")
    if head is None:
        return None
    listed = {head.manifest.report, *(name for table in head.manifest.tables.values() for name in table.files)}
    listed.update(head.manifest.training.model_files if head.manifest.training else ())
    return head.manifest if listed <= files_of(output, version) else None


def files_of(output: str, version: str) -> set[str]:
    return {file.path.removeprefix(f"{output}/") for file in storage.list_files(f"{output}/versions/{version}")}


def read_lineage(output: str, version: str) -> Lineage | None:
    path = f"{output}/versions/{version}/lineage.json"
    return Lineage.model_validate_json(storage.read(path)) if storage.stat(path) else None


def _encode(manifest: Manifest) -> bytes:
    return manifest.model_dump_json(indent=2).encode() + b"\n"


def seal(output: str, manifest: Manifest, lineage: Lineage) -> None:
    storage.write(f"{output}/versions/{manifest.version}/lineage.json", lineage.model_dump_json().encode())
    storage.write(f"{output}/versions/{manifest.version}/manifest.json", _encode(manifest))


def commit(output: str, manifest: Manifest, started_from: Head | None) -> None:
    """Make a version current, unless another run has committed a different one since this run started."""
    previous = started_from.manifest if started_from else None
    # The next run is checked against the overrides, which can change without making another version.
    if not (previous and (previous.version, previous.overrides) == (manifest.version, manifest.overrides)):
        if previous and previous.version != manifest.version:
            mark_used(output, previous.version)
        head = started_from
        while (head and head.manifest.version) == (previous and previous.version):
            if storage.swap(f"{output}/manifest.json", _encode(manifest), head.content if head else None):
                return
            head, tried = read_head(output), head
            if head == tried:
                break
    winner = current(output).version
    if winner != manifest.version:
        raise RunError(
            f"Another run committed version {winner} to {output} meanwhile, and that stays current. "
            "Start this run again to replace it; its finished work is kept."
        )
