"""Digests of what each step gives on fixed inputs. `python -m tests.revisions` records them in revisions.json."""

import json
import re
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from jori.infra import cache, versions
from jori.infra.hashing import fingerprint
from jori.tasks.engine import plugin_signals
from jori.tasks.engine.recipe import Recipe
from jori.tasks.evaluation import version as evaluation
from tests import subflows
from tests.helpers import EXAMPLE
from tests.make_released_outputs import curate_all
from tests.model_server import ModelServer
from tests.plugin_runs import CAPTIONING, model, run_here, write_plugin

RECORDED = Path(__file__).with_name("revisions.json")
_SEES_EVERYTHING = """
import zlib
@jori.signal(max=2**31)
def seen(sample):
    fields = sample.id, sample.text, sample.messages, sample.url, sample.metadata, len(sample.images)
    return zlib.crc32(repr(fields).encode())
"""


def run_everything(folder):
    """Each flow's source and settings, as `curate_all` gives them."""
    runs = curate_all(folder)
    run_here("clean", EXAMPLE.parent / "captions.jsonl", folder / "clean", "text.language=en")
    with ModelServer(lambda call: f"A picture of {call.size} pixels.") as server:
        run_here("captioning", EXAMPLE, folder / "per-sample", f"plugins={CAPTIONING}", *model(server))
    run_here("interleaved", EXAMPLE, folder / "plugin", f"plugins={write_plugin(folder / 'p.py', _SEES_EVERYTHING)}")
    with ModelServer(lambda call: "B") as server:
        settings = subflows.load("evaluate", "settings")(models={"default": {"url": server.url, "name": "small"}})
        subflows.run_here(None, [], "evaluate", folder / "multi-image", folder / "evaluate", settings)
    return runs


def _digest(folder, tables):
    """Leaves out what differs between two runs: folders, files' stamps, the order of rows, and floats' last digits."""
    stamps = {path.stat().st_mtime_ns for root in (folder, EXAMPLE.parent) for path in root.rglob("*")}
    texts = []
    for table in tables:
        for row in table.to_pylist():
            row.pop("bucket", None)  # a hash of a screenshot's path
            row = json.dumps(json.loads(row["json"]), sort_keys=True) if "json" in row else row
            text = repr(row).replace(str(folder), "").replace(str(EXAMPLE), "").replace(str(EXAMPLE.parent), "")
            text = re.sub(r"\d{19}", lambda number: "" if int(number[0]) in stamps else number[0], text)
            texts.append(re.sub(r"\d+\.\d{6,}", lambda number: f"{float(number[0]):.4g}", text))
    assert texts
    return fingerprint(sorted(texts))[:16]


def digests(folder, flows):
    """By flow and step: its revision, and the digest of its results."""

    def of(flow, step):
        output = folder / flow
        if step == "tables":
            files = [name for table in versions.current(str(output)).tables.values() for name in table.files]
            return _digest(folder, (pq.read_table(output / name) for name in files))
        names = [entry.name for entry in cache.finished(str(output), step).values()]
        return _digest(folder, cache.get_each(str(output), names))

    revisions = {flow: subflows.load(flow, "recipe").revisions for flow in [*flows, "clean"]}
    revisions |= {"per-sample": Recipe.revisions, "plugin": {"tables": plugin_signals.REVISION}}
    revisions |= {"evaluate": {"tables": evaluation.REVISION}}
    return {
        f"{flow}/{step}": [revision, of(flow, step)] for flow in revisions for step, revision in revisions[flow].items()
    }


def unrevised(recorded, now):
    """The steps whose results changed while their revision did not."""
    return [
        name
        for name, (revision, digest) in now.items()
        if recorded.get(name, [None])[0] == revision and recorded[name][1] != digest
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made_in:
        found = digests(Path(made_in), run_everything(Path(made_in)))
    RECORDED.write_text(
        "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(pair)}" for name, pair in found.items()) + "\n}\n"
    )
