"""The step cache: finished tables under OUTPUT/cache, by key.

An entry's name carries a short note, so one listing tells the driver all that it needs, and it opens none of them.
Small entries share one file, a pack. Their keys and notes are in its schema, so the driver reads only its head.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import orjson
import pyarrow as pa
from pydantic import BaseModel

from jori.infra import storage
from jori.infra.errors import RunError
from jori.infra.hashing import fingerprint

Record = TypeVar("Record", bound=BaseModel)
ENTRY_NAME = r"[0-9a-f]{32}[0-9-]*_(?:[0-9a-f-]+|pack)\.arrow"
_HEAD_BYTES = 64 << 10  # holds the schema of a pack with several hundred entries
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Entry(NamedTuple):
    name: str  # its file, relative to OUTPUT; in a pack, followed by #key:first row:rows
    note: str


Contents = Sequence[tuple[str, str, int]]  # the key, note and row count of each entry in a pack


def finished(output: str, step: str) -> dict[str, Entry]:
    """The newest entry of each key."""
    files = storage.list_files(f"{output}/cache/{step}", lambda name: bool(re.fullmatch(ENTRY_NAME, name)))
    names = [file.path.removeprefix(f"{output}/") for file in sorted(files, key=lambda file: file.modified)]
    packs = [name for name in names if name.endswith("_pack.arrow")]
    contents = dict(zip(packs, storage.overlapped(output, lambda pack: _contents(output, pack), packs), strict=True))
    entries = {}
    for name in names:
        if name in contents:
            entries.update(_packed_entries(name, contents[name]))
        else:
            entries[key_of(name)] = Entry(name, name.removesuffix(".arrow").rpartition("_")[2])
    return entries


def _contents(output: str, pack: str) -> Contents:
    head = storage.read(f"{output}/{pack}", 0, _HEAD_BYTES)
    try:
        return orjson.loads(pa.ipc.open_stream(head).schema.metadata[b"contents"])
    except (pa.ArrowInvalid, OSError):
        raise _damaged(output, pack) from None


def _packed_entries(pack: str, contents: Contents) -> dict[str, Entry]:
    starts = itertools.accumulate((rows for _, _, rows in contents), initial=0)
    return {
        key: Entry(f"{pack}#{key}:{start}:{rows}", note)
        for (key, note, rows), start in zip(contents, starts, strict=False)
    }


def entry_name(step: str, key: str, note: str) -> str:
    return f"cache/{step}/{key}_{note}.arrow"


def put(output: str, step: str, key: str, note: str, table: pa.Table, attachment: bytes = b"") -> Entry:
    if attachment:
        table = table.replace_schema_metadata({"attachment": attachment})
    table = table.combine_chunks()

    def write_to(sink: pa.NativeFile) -> int:
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.tell()

    # Sized first, since a buffer that grows is copied again and again.
    content = pa.allocate_buffer(write_to(pa.MockOutputStream()))
    write_to(pa.FixedSizeBufferWriter(content))
    name = entry_name(step, key, note)
    storage.write(f"{output}/{name}", memoryview(content))
    return Entry(name, note)


def put_all(output: str, step: str, contents: Contents, table: pa.Table) -> dict[str, Entry]:
    """Up to a few hundred entries in one file, by key. `table` has the rows of one after another."""
    if len(contents) < 2:
        return {key: put(output, step, key, note, table) for key, note, _ in contents}
    table = table.replace_schema_metadata({"contents": orjson.dumps(contents)})
    return _packed_entries(put(output, step, fingerprint(contents), "pack", table).name, contents)


def get(output: str, file: str) -> pa.Table:
    return _open(output, file).read_all().replace_schema_metadata()


def attachment(output: str, file: str) -> bytes:
    return (_open(output, file).schema.metadata or {}).get(b"attachment", b"")


def _open(output: str, file: str) -> pa.RecordBatchReader:
    content = storage.read(f"{output}/{file}")
    if not content.endswith(_END_OF_STREAM):
        raise _damaged(output, file)
    return pa.ipc.open_stream(content)


def get_each(output: str, names: Sequence[str]) -> list[pa.Table]:
    """Reads a pack once, however many of its entries are named."""
    files = list(dict.fromkeys(map(file_of, names)))
    tables = dict(zip(files, storage.overlapped(output, lambda file: get(output, file), files), strict=True))

    def rows_of(name: str) -> pa.Table:
        file, _, place = name.partition("#")
        return tables[file].slice(*map(int, place.split(":")[1:])) if place else tables[file]

    return [rows_of(name) for name in names]


def _damaged(output: str, file: str) -> RunError:
    return RunError(f"The cache entry {output}/{file} is damaged. Delete it, and run the flow again.")


def put_record(output: str, step: str, key: str, note: str, record: BaseModel) -> Entry:
    return put(output, step, key, note, pa.table({"json": pa.array([record.model_dump_json()], pa.large_string())}))


def get_record(output: str, name: str, schema: type[Record]) -> Record:
    return schema.model_validate_json(get(output, name)["json"][0].as_py())


def file_of(name: str) -> str:
    return name.partition("#")[0]


def key_of(name: str) -> str:
    """Unlike its name, an entry's key does not depend on what it was packed with."""
    file, _, place = name.partition("#")
    return place.partition(":")[0] or file.rpartition("/")[2].partition("_")[0]
