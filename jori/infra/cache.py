"""The step cache: finished tables under OUTPUT/cache, by key.

An entry's name carries a short note, so one listing tells the driver all that it needs, and it opens none of them.
"""

from typing import NamedTuple

import pyarrow as pa

from jori.infra import storage


class Entry(NamedTuple):
    name: str  # relative to OUTPUT
    note: str


def finished(output: str, step: str) -> dict[str, Entry]:
    """The newest entry of each key."""
    entries = {}
    files = storage.list_files(f"{output}/cache/{step}", lambda name: name.endswith(".arrow"))
    for file in sorted(files, key=lambda file: file.modified):
        key, _, note = file.path.rpartition("/")[2].removesuffix(".arrow").partition("_")
        entries[key] = Entry(file.path.removeprefix(f"{output}/"), note)
    return entries


def put(output: str, step: str, key: str, note: str, table: pa.Table) -> Entry:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    name = f"cache/{step}/{key}_{note}.arrow"
    storage.write(f"{output}/{name}", memoryview(sink.getvalue()))
    return Entry(name, note)


def get(output: str, name: str) -> pa.Table:
    return pa.ipc.open_stream(storage.read(f"{output}/{name}")).read_all()
