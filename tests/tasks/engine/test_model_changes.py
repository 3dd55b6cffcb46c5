"""Other weights under a stored name are noticed, and so is a server that no longer refuses."""

import os
import shlex
import shutil

import numpy as np
import pytest
import safetensors.numpy

from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.models.provenance import file_weights
from tests import gui_runs, reasoning_runs
from tests.model_server import ModelServer, error
from tests.pdf_runs import run_pdf, script, write_pdfs


def as_vllm(server, weights):
    server.cards = {"small": {"owned_by": "vllm", "root": weights, "parent": None}}


def as_lora(server, weights):
    server.cards = {"small": {"root": "/adapter", "parent": "base"}, "base": {"root": weights}}
    server.models = "small", "large", "base"


def as_sglang(server, weights):
    server.cards = {"small": {"owned_by": "sglang", "root": "small"}}
    server.native = {"/get_model_info": {"model_path": "/model", "weight_version": weights}}


def as_llama_cpp(server, weights):
    server.cards = {"small": {"owned_by": "llamacpp", "meta": {"size": 7}}}
    server.native = {"/props": {"model_path": weights}}


def as_ollama(server, weights):
    server.cards = {"small": {"id": "small:latest", "owned_by": "library"}}
    server.native = {"/api/tags": {"models": [{"name": "small:latest", "digest": weights}]}}


@pytest.fixture
def server():
    usual = script()
    with ModelServer(lambda call: "Hello" if call.text == "Hi" else usual(call)) as server:
        yield server


@pytest.fixture
def run(tmp_path, server):
    source = write_pdfs(tmp_path / "in", a=1)
    return lambda *assignments: run_pdf(source, tmp_path / "out", server, *assignments).manifest


def advised_setting(refusal):
    return shlex.split(str(refusal.value).rpartition("--set ")[2])[0]


@pytest.mark.parametrize("serve", [as_vllm, as_lora, as_sglang, as_llama_cpp, as_ollama])
def test_other_weights_stop_even_a_rerun_that_has_every_reply(run, server, serve):
    serve(server, "/old")
    first = run()
    serve(server, "/new")
    with pytest.raises(UserError, match=r"/old.*/new.*models\.default\.revision"):
        run()
    assert run("models.default.revision=2").work.model_calls > 0
    serve(server, "/old")
    assert run().version == first.version


def test_moved_weights_are_declared_once_and_cost_nothing(run, server):
    as_vllm(server, "/old")
    first = run()
    as_vllm(server, "/new place, it's")
    with pytest.raises(UserError) as refusal:
        run()
    assert run(advised_setting(refusal)).version == run().version == first.version

    server.models, server.cards = ("/renamed", "large"), {"/renamed": {"root": "/renamed"}}
    renamed = run("models.default.name=/renamed", "models.default.replies_of=small", "questions.min_confidence=0.8")
    assert renamed.version != first.version and len(server.calls) == first.work.model_calls


def test_replies_without_a_record_stay_usable_and_need_no_server(run, server, tmp_path):
    as_vllm(server, "/old")
    first = run()
    shutil.rmtree(tmp_path / "out/provenance")
    server.stop()
    assert run().version == first.version
    server.start()
    assert run().work.model_calls == 0
    as_vllm(server, "/new")
    with pytest.raises(UserError, match="/new"):
        run()


def test_replicas_that_disagree_are_refused_before_any_request(run, server, tmp_path):
    with ModelServer(script()) as other:
        as_vllm(server, "/a"), as_vllm(other, "/b")
        both = f"models.default.url=[{server.url}, {other.url}]"
        with pytest.raises(UserError, match="replicas serve different weights as small: /a, /b") as refusal:
            run(both)
        assert not (server.calls or other.calls or (tmp_path / "out").exists())
        assert run(both, advised_setting(refusal)).version == run(both).version


def test_a_server_that_comes_back_with_other_weights_stops_the_run(run, server):
    as_vllm(server, "/old")
    server.script = script(
        Metadata=lambda call: None if server.of("Metadata")[1:] else as_vllm(server, "/new") or error(503)
    )
    with pytest.raises(UserError, match="/new"):
        run()


def save_weights(folder, projector=0.0):
    folder.mkdir(exist_ok=True)
    tensors = {"body": np.ones(1 << 20, np.float32), "projector": np.full(8, projector, np.float32)}
    safetensors.numpy.save_file(tensors | {"tail": np.ones(1 << 20, np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return str(folder)


def test_files_are_known_by_their_tensors_also_in_the_hubs_cache(tmp_path, monkeypatch):
    same, tuned = (file_weights(save_weights(tmp_path / name, value), None) for name, value in (("a", 0), ("b", 1)))
    assert same == file_weights(save_weights(tmp_path / "copy"), None) != tuned
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--maker--model"
    (repository / "snapshots").mkdir(parents=True), (repository / "refs").mkdir()
    for commit, folder, expected in (("1" * 40, "a", same), ("2" * 40, "b", tuned)):
        shutil.copytree(tmp_path / folder, repository / "snapshots" / commit, copy_function=os.symlink)
        (repository / "refs/main").write_text(commit)
        assert file_weights("maker/model", None) == expected
    assert file_weights("maker/absent", None) is None


def test_a_local_model_whose_folder_changed(tmp_path):
    source, named = reasoning_runs.write_photos(tmp_path / "in"), f"embedder.name={save_weights(tmp_path / 'model')}"
    with ModelServer(reasoning_runs.script(), reasoning_runs.MODELS) as server:
        reasoning_runs.run_reasoning(source, tmp_path / "out", server, named)
        save_weights(tmp_path / "model", projector=1)
        with pytest.raises(UserError, match=r"its files now have.*set embedder\.revision"):
            reasoning_runs.run_reasoning(source, tmp_path / "out", server, named)


def test_refused_requests_are_sent_again_once_the_server_takes_them(tmp_path):
    source, output = write_pdfs(tmp_path / "in", a=1, b=1, c=1), tmp_path / "out"
    too_long = []

    def refuse_the_first_two(call):
        if "질문" not in call.text:  # the harmless request that tells a record's fault from the server's
            return {}
        if len(too_long) < 2:
            too_long.append(call.urls)
        return error(400, "too long") if call.urls in too_long else None

    limited = script(Verification=refuse_the_first_two)
    with ModelServer(limited) as server:
        first = run_pdf(source, output, server)
        assert len(first.kept) == 1 and run_pdf(source, output, server).manifest.version == first.manifest.version
        server.stop()
        assert run_pdf(source, output, server).manifest.version == first.manifest.version
        server.start()
        server.script, before = script(), len(server.calls)
        mended = run_pdf(source, output, server)
        assert len(mended.kept) == 3 and [call.schema for call in server.calls[before:]] == ["Verification"] * 2
        assert run_pdf(source, output, server).manifest.work.model_calls == 0
    assert versions.current(str(output)).version == mended.manifest.version


def test_more_refusals_than_samples_are_all_sent_again(tmp_path):
    source = gui_runs.write_samples(tmp_path / "in", [gui_runs.sample(f"{kind}{n}") for kind in "ab" for n in range(6)])

    def limited(call):
        return error(413) if "Open b" in call.text else gui_runs.as_told(call) if "Open" in call.text else "Hello"

    with ModelServer(limited, list(gui_runs.MODELS)) as server:
        assert len(gui_runs.run_gui(source, tmp_path / "out", server).kept) == 6
        server.script = gui_runs.as_told
        assert len(gui_runs.run_gui(source, tmp_path / "out", server).kept) == 12
