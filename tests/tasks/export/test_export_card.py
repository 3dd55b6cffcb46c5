"""What an export says about itself, and what it keeps quiet about."""

import json

import pytest

from jori.infra.errors import UserError
from jori.schemas.tables import DOCUMENTS
from jori.tasks.export.formats import TRAINERS
from tests.gui_runs import run_gui, sample, write_samples
from tests.helpers import document, write_jsonl
from tests.model_server import ModelServer
from tests.pdf_runs import run_flow, run_pdf, script, write_pdfs
from tests.tasks.export.test_export import (  # noqa: F401
    blocks,
    contents,
    curated,
    datasets,
    export,
    read_jsonl,
    run_card,
    version,
)


def card_of(output, table="kept"):
    export(output, "jsonl", output.parent / "to", table)
    return (output.parent / "to/README.md").read_text()


def pdf_output(folder, *assignments, flow="pdf"):
    with ModelServer(script()) as server:
        run_pdf(write_pdfs(folder / "in", a=2, b=1), folder / "out", server, *assignments, flow=flow)
    return folder / "out"


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    return pdf_output(tmp_path_factory.mktemp("benchmark"), flow="benchmark")


@pytest.mark.parametrize("table", ["items", "pages"])
@pytest.mark.parametrize("format", TRAINERS)
def test_a_benchmark_is_not_exported_for_a_trainer(benchmark, tmp_path, table, format):
    with pytest.raises(UserError, match="belongs to a benchmark"):
        export(benchmark, format, tmp_path / "to", table)
    assert not (tmp_path / "to").exists()


@pytest.mark.parametrize("format", ["jsonl", "huggingface"])
def test_a_benchmark_is_a_test_set(benchmark, tmp_path, datasets, format):  # noqa: F811
    rows = export(benchmark, format, tmp_path / "to", "items").rows
    assert list(datasets.load_dataset(str(tmp_path / "to"))) == ["test"]
    assert len(run_card(tmp_path / "to")["rows"]) == rows
    assert [file.name.partition("-")[0] for file in (tmp_path / "to/data").iterdir()] == ["test"]
    card = (tmp_path / "to/README.md").read_text()
    assert "This is a test set" in card and "rejected or have not seen" in card


def test_a_trial_is_called_one(tmp_path):
    (warning,) = export(pdf_output(tmp_path, "limit=1"), "ms-swift", tmp_path / "to").warnings
    notice = "This is a trial: the run was limited to 1 record of its source."
    assert warning.startswith(notice) and notice in (tmp_path / "to/README.md").read_text()
    assert "trial" not in card_of(pdf_output(tmp_path))


def test_the_card_of_a_pdf_output_says_what_is_rejected_and_that_nothing_is_masked(tmp_path):
    card = card_of(pdf_output(tmp_path, "pii.reject=[resident,card]"))
    assert "Personal data is not masked." in card and "found in it: resident, card." in card
    card = card_of(pdf_output(tmp_path, "pii.reject=[]"), "pages")
    assert "Personal data is not masked." in card and "rejected whole" not in card


def test_the_cards_of_an_interleaved_output(curated):  # noqa: F811
    assert " is masked" in card_of(curated)
    assert all("not training data" in card_of(curated, table) for table in ("rejected", "signals"))


def test_no_table_gives_away_a_folder_or_a_server(tmp_path):
    secret = tmp_path / "secret-folder"
    with ModelServer(script(), models=(f"{secret}/weights", "large")) as server:
        settings = [f"models.default.name={secret}/weights", "models.default.extra={user: secret-user}"]
        run_pdf(write_pdfs(secret / "pdfs", a=1), secret / "pdf", server, *settings)
    samples = [sample("found"), sample("lost", image="missing.png")]
    run_gui(write_samples(secret / "screens", samples), secret / "gui", None, "cross_check.enabled=false")
    pictured = document("1", "text", [f"{secret}/screens/s.png", f"{secret}/screens/lost.png"])
    talk = {"id": "1", "images": pictured["images"][1:], "question": "<image><image> Which?", "answer": "The first."}
    run_flow("multi-image", write_jsonl(secret / "screens/talk.jsonl", [talk]), secret / "multi-image")

    tables = {"pdf": ("kept", "pages", "documents", "signals"), "gui": ("kept", "rejected", "signals")}
    for flow, names in (tables | {"multi-image": ("rejected", "signals")}).items():
        for name in names:
            export(secret / flow, "jsonl", tmp_path / "to", name)
            everything = b"".join(contents(tmp_path / "to").values())
            assert b"secret-" not in everything and b"127.0.0.1" not in everything, (flow, name)
    export(secret / "pdf", "jsonl", tmp_path / "to")
    assert read_jsonl(tmp_path / "to")[0]["writer"] == "weights"


def test_settings_lose_relative_locations_and_how_servers_are_called(tmp_path):
    role = {"name": "Qwen/Qwen3-VL-8B", "url": "secret:8000", "vllm_args": ["--api-key", "secret"], "revision": "v2"}
    settings = {
        "prompts": "secret",
        "exclude": {"benchmarks": ["secret/bench"], "threshold": 0.8},
        "edu": {"labels": "secret.csv", "scorer": {"ko": "secret.bin"}},
        "detector": {"name": "secret/models/detr", "labels": ["cat"]},
        "models": {"attempts": 3, "writer": role},
    }
    card = card_of(version(tmp_path / "out", DOCUMENTS, [blocks("1", "a")], settings=settings))
    shown = json.loads(card.split("\n```json\n")[1].split("\n```\n")[0])
    assert "secret" not in card and shown["detector"] == {"name": "detr", "labels": ["cat"]}
    assert shown["models"] == {"attempts": 3, "writer": {"name": "Qwen/Qwen3-VL-8B", "revision": "v2"}}
