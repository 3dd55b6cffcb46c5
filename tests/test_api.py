import asyncio
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pytest

import jori
from tests.helpers import EXAMPLE, curate


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    curate(EXAMPLE, folder := tmp_path_factory.mktemp("api") / "<b>out")
    return jori.open(folder)


def test_importing_jori_loads_nothing_and_every_name_is_documented():
    script = (
        "import jori, sys; print([name for name in sys.modules if name.startswith(('jori.', 'pydantic', 'pyarrow'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    manual = (Path(__file__).parents[1] / "docs/python.md").read_text() + (
        Path(__file__).parents[1] / "docs/plugins.md"
    ).read_text()
    assert [name for name in jori.__all__ if not getattr(jori, name).__doc__ or f"jori.{name}" not in manual] == []
    with pytest.raises(AttributeError):
        jori.rnu  # noqa: B018


def test_tables_are_read_whole_or_lazily_from_either_store(folder):
    expected = curate(EXAMPLE, folder)
    out = jori.open(folder)
    assert out.manifest == expected.manifest and out.table().to_pylist() == expected.kept
    assert out.table("rejected", ["id", "reason"]).column_names == ["id", "reason"]
    duplicates = out.dataset("signals").to_table(["duplicate_of"], filter=pyarrow.dataset.field("stage") == "dedup")
    assert len(duplicates) == 1 and out.dataset().count_rows() == 8


def test_a_record_an_image_and_the_funnel(out):
    record = out.record("first-loaf")
    assert record["signals"]["stage"] is None and out.image(next(filter(None, record["record"]["images"]))).size == (
        320,
        240,
    )
    page = out._repr_html_()
    assert "<td>quality</td><td>14 documents</td><td>2</td>" in page and "&lt;b&gt;out" in page and "<b>out" not in page
    assert "kept 8, rejected 9" in repr(out) and Path(out.report).is_file()


def test_tune_works_inside_an_event_loop(out):
    async def cell():
        return out.tune({"quality": {"min_words": np.int64(900)}}), out.tune()

    tighter, same = asyncio.run(cell())
    assert (tighter.kept, tighter.kept_now, tighter.exact) == (0, 8, True) and same.stages == out.manifest.stages
    assert "--set quality.min_words=900" in tighter.command and "too_few_words" in tighter._repr_html_()


def test_mistakes_are_exceptions(out, tmp_path):
    for call, message in [
        (lambda: jori.open(tmp_path), "holds no finished jori run"),
        (lambda: out.table("keep"), "It has: kept, rejected, signals"),
        (lambda: out.table(columns=["text"]), "has no column text"),
        (lambda: out.record("nobody"), "has no record"),
        (lambda: out.tune({"quality.min_word": 1}), "Did you mean quality.min_words"),
        (lambda: out.tune({"signals.mine.max": 1}), "has no signal mine"),
        (
            lambda: jori.run("interleaved", EXAMPLE, output=tmp_path, settings={"plugins": [len]}),
            "Save a plugin to a file",
        ),
        (lambda: jori.run("interleaved", tmp_path / "none", output=tmp_path / "out"), "does not exist"),
    ]:
        with pytest.raises(jori.UserError, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_export(out, tmp_path):
    exported = out.export("jsonl", tmp_path / "to")
    lines = [line for path in (tmp_path / "to").rglob("*.jsonl") for line in path.read_text().splitlines()]
    assert exported.rows == 8 and [json.loads(line)["id"] for line in lines] == out.table()["id"].to_pylist()
