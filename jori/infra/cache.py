"""The step cache: finished tables under OUTPUT/cache, by key.

An entry's name carries a short note, so one listing tells the driver all that it needs, and it opens none of them.
"""

import re
from typing import NamedTuple, TypeVar

import pyarrow as pa
from pydantic import BaseModel

from jori.infra import storage
from jori.infra.errors import RunError

Record = TypeVar("Record", bound=BaseModel)
ENTRY_NAME = r"[0-9a-f]{32}[0-9-]*_[0-9a-f-]+\.arrow"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Entry(NamedTuple):
    name: str  # relative to OUTPUT
    note: str


def finished(output: str, step: str) -> dict[str, Entry]:
    """The newest entry of each key."""
    entries = {}
    files = storage.list_files(f"{output}/cache/{step}", lambda name: bool(re.fullmatch(ENTRY_NAME, name)))
    for file in sorted(files, key=lambda file: file.modified):
        note = file.path.removesuffix(".arrow").rpartition("_")[2]
        entries[key_of(file.path)] = Entry(file.path.removeprefix(f"{output}/"), note)
    return entries


def entry_name(step: str, key: str, note: str) -> str:
    return f"cache/{step}/{key}_{note}.arrow"


def put(output: str, step: str, key: str, note: str, table: pa.Table) -> Entry:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    name = entry_name(step, key, note)
    storage.write(f"{output}/{name}", memoryview(sink.getvalue()))
    return Entry(name, note)


def get(output: str, name: str) -> pa.Table:
    content = storage.read(f"{output}/{name}")
    if not content.endswith(_END_OF_STREAM):
        raise RunError(f"The cache entry {output}/{name} is damaged. Delete it, and run the flow again.")
    return pa.ipc.open_stream(content).read_all()


def put_record(output: str, step: str, key: str, note: str, record: BaseModel) -> Entry:
    return put(output, step, key, note, pa.table({"json": pa.array([record.model_dump_json()], pa.large_string())}))


def get_record(output: str, name: str, schema: type[Record]) -> Record:
    return schema.model_validate_json(get(output, name)["json"][0].as_py())


def key_of(name: str) -> str:
    return name.rpartition("/")[2].partition("_")[0]
