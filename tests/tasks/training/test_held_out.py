"""Whether a row is held out, or was trained on, goes by its content."""

import json
import shutil

import pytest
import torch

from jori.infra.errors import UserError
from jori.schemas.train import TrainSettings
from jori.tasks.training.data import files
from jori.tasks.training.data.fitting import fit_to_data
from jori.tasks.training.data.lanes import held_out_packs
from jori.tasks.training.held_out_loss import HeldOutLoss
from jori.tasks.training.methods import base
from jori.tasks.training.notes import KEYS_FILE
from jori.tasks.training.preparation import prepare_training
from tests.gui_runs import run_gui, sample, write_samples
from tests.helpers import TEXT_ONLY, article, curate, document, photo, read_table, write_jsonl
from tests.multi_image_runs import mixed_rows, run_twins, write_source
from tests.tasks.training.data_inputs import (
    chat,
    encoder_of,
    model_folder,
    packs_of,
    picture,
    plan_of,
    text_of,
    write_output,
)
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401
from tests.train_runs import conversations, losses, train_here

MODEL = "idefics3"


@pytest.fixture
def trained_on(monkeypatch):
    """The texts of all samples that the runs of a test read for training."""
    texts, draw = set(), base.Method.draw

    def recording(self, lane, reader):
        pack, skipped = draw(self, lane, reader)
        texts.update(map(text_of, pack))
        return pack, skipped

    monkeypatch.setattr(base.Method, "draw", recording)
    return texts


def scored_ids(model, source, share=None, seed=None, trained_on=()):
    try:
        return {row["id"] for row in HeldOutLoss(str(model), None, trained_on).measure(str(source), share, seed, 999)}
    finally:
        torch.distributed.destroy_process_group()


def numbered_chats(numbers, prefix="r"):
    return [chat(f"{prefix}{index}", f"({number})?", f"It is {number}.") for index, number in enumerate(numbers)]


def test_the_same_data_in_another_folder_gives_the_same_split_and_losses(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1500)
    results = []
    for folder in (tmp_path / "a", tmp_path / ("a much longer name" * 8)):
        screens = write_samples(
            folder / "screens", [sample(f"s{n}", image=f"{n // 2}.png") for n in range(60)], size=(64, 64)
        )
        run_gui(screens, folder / "gui", None, "cross_check.enabled=false")
        run_twins(write_source(folder / "photos", mixed_rows(30)), folder / "twins", "share=0.5")
        sources = [folder / "gui", folder / "twins", conversations(folder / "chats", 30)]
        mixture = f"mixture={json.dumps([{'source': str(source)} for source in sources])}"
        assert train_here(sources[0], folder / "out", model_folder(MODEL), "steps=3", "max_length=512", mixture) == 0
        plan = plan_of(
            mixture=[{"source": str(source)} for source in sources],
            max_length=512,
            held_out={"share": 0.3, "packs": 99},
        )
        held_out = [sample.id for pack in held_out_packs(plan, 0, encoder_of()) for sample in pack]
        results.append((held_out, losses(folder / "out"), read_table(folder / "out", "held_out")))
    assert results[0] == results[1]
    assert {id[0] for id in results[0][0]} == {"s", "r", "c"} and len(results[0][2]) == 2
    twins = {id for id in results[0][0] if id.endswith("#twin")}
    assert twins and {id.removesuffix("#twin") for id in twins} <= set(results[0][0])


def test_rows_keep_their_side_when_their_ids_and_file_names_change(tmp_path):
    def held_out_texts(name, rows):
        output = curate(write_jsonl(tmp_path / f"{name}.jsonl", rows), tmp_path / name, TEXT_ONLY) and tmp_path / name
        plan = plan_of(output, max_length=4096, held_out={"share": 0.4, "packs": 99})
        return {text_of(sample) for pack in held_out_packs(plan, 0, encoder_of()) for sample in pack}

    rows = [document(None, article(number)) for number in range(20)]
    before, after = held_out_texts("a", rows), held_out_texts("b", rows[1:])
    assert 2 < len(before) < 18 and before - {article(0)} == after


@pytest.mark.parametrize("seed", range(12))
def test_a_small_set_is_never_held_out_whole(tmp_path, seed):
    image = picture(tmp_path / "a.png")
    rows = [chat(f"r{number}", f"<image>{number}?", "A", images=[image]) for number in range(5)]
    mixture = [
        {"source": write_output(tmp_path / name, "multi-image", data)}
        for name, data in (("a", rows), ("b", numbered_chats([1, 2])))
    ]
    plan = fit_to_data(plan_of(mixture=mixture, seed=seed, held_out={"share": 0.7}), encoder_of())
    trained = {text_of(sample) for pack in packs_of(plan, 8) for sample in pack}
    assert sum("<image>" in text for text in trained) == 5 and any("It is" in text for text in trained)
    assert not trained & {text_of(sample) for pack in held_out_packs(plan, 0, encoder_of()) for sample in pack}


def test_a_copy_of_a_measured_row_in_another_group_is_not_trained_on(tmp_path, trained_on):
    rows = [row | {"document": f"{copy}/{row['id']}"} for copy in "ab" for row in numbered_chats(range(20))]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    assert train_here(source, tmp_path / "out", model_folder(MODEL), "steps=8", "held_out.packs=99") == 0
    plan = plan_of(source, max_length=128, held_out={"share": 0.2, "packs": 99})
    measured = {text_of(sample) for pack in held_out_packs(plan, 0, encoder_of()) for sample in pack}
    assert measured and len(trained_on) == 20 - len(measured) and not measured & trained_on


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A checkpoint that has learned all of the numbers 0 to 19, of which it held none out."""
    folder = tmp_path_factory.mktemp("parent")
    data = write_output(folder / "data", "multi-image", numbered_chats(range(20)))
    assert train_here(data, folder / "out", model_folder(MODEL), "steps=6", "held_out.share=0") == 0
    return next(folder.glob("out/versions/*/model"))


@pytest.mark.parametrize(("share", "seed"), [(None, None), (1, 0), (0.9, 5)])
def test_no_loss_is_scored_on_a_trained_row_under_another_id_or_output(tmp_path, parent, share, seed):
    second = write_output(tmp_path / "second", "multi-image", numbered_chats(range(25, 5, -1), "x"), version="1" * 16)
    scored = scored_ids(parent, second, share, seed)
    assert scored and scored <= {f"x{index}" for index in range(6)}


def test_a_checkpoint_knows_what_its_parent_learned_after_that_has_gone(tmp_path, parent):
    moved = shutil.copytree(parent, tmp_path / "parent")
    data = write_output(tmp_path / "data", "multi-image", numbered_chats(range(10, 40)), version="1" * 16)
    assert train_here(data, tmp_path / "out", moved, "steps=8", "held_out.share=0.5", "held_out.packs=99") == 0
    shutil.rmtree(moved)
    child = shutil.move(next(tmp_path.glob("out/versions/*/model")), tmp_path / "elsewhere")
    scorer = HeldOutLoss(str(child), None)
    rows = scorer.measure(data, None, None, 99)
    torch.distributed.destroy_process_group()
    assert rows and all(int(row["id"][1:]) >= 10 for row in rows)
    # The run's own figure was taken on the same rows. They are of one length, so that all averages agree.
    during = read_table(tmp_path / "out", "held_out")[-1]["held_out_loss"]
    assert sum(row["loss"] for row in rows) / sum(row["tokens"] for row in rows) == pytest.approx(during, rel=1e-4)


def test_a_checkpoint_that_has_lost_its_keys_is_refused_unless_its_data_is_named(tmp_path, parent):
    model = shutil.copytree(parent, tmp_path / "model", ignore=shutil.ignore_patterns(KEYS_FILE))
    data = write_output(tmp_path / "data", "multi-image", numbered_chats(range(15, 25)), version="1" * 16)
    with pytest.raises(UserError, match=f"lacks its file {KEYS_FILE}"):
        scored_ids(model, data)
    assert scored_ids(model, data, trained_on=[str(parent.parents[3] / "data")]) == {f"r{n}" for n in range(5, 10)}
    assert train_here(data, tmp_path / "out", model, "steps=1", "held_out.share=0.5") == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["training"]["held_out_loss"] is None and "No held-out figures" in manifest["warnings"][0]


def test_an_overwritten_image_stops_a_training_on_an_output(tmp_path, capsys):
    source = write_source(tmp_path / "photos", mixed_rows(4))
    run_twins(source, tmp_path / "twins", "share=0")
    (source / "r1-2.jpg").write_bytes(photo(32, 24, seed=1))
    assert (
        train_here(
            tmp_path / "twins", tmp_path / "out", model_folder(MODEL), "steps=4", "max_length=512", "held_out.share=0"
        )
        == 1
    )
    assert "r1-2.jpg has changed since its rows were curated" in capsys.readouterr().err
    torch.distributed.destroy_process_group()


def version_of(source, tmp_path, **settings):
    return prepare_training(
        str(source), str(tmp_path / "out"), TrainSettings(model=model_folder(MODEL), **settings)
    ).job


def test_an_overwritten_image_of_a_users_file_makes_another_version(tmp_path):
    source = conversations(tmp_path / "chats", 6)
    before = version_of(source, tmp_path).version
    assert version_of(source, tmp_path).version == before
    (tmp_path / "chats/images/1.jpg").write_bytes(photo(65, 64, seed=99))
    assert version_of(source, tmp_path).version != before


def test_the_default_length_fits_the_rows(tmp_path):
    short = write_jsonl(tmp_path / "short.jsonl", numbered_chats(range(5)))
    long = write_jsonl(tmp_path / "long.jsonl", [chat(str(n), "x" * (6000 + 200 * n), "A") for n in range(6)])
    assert [version_of(source, tmp_path).plan.stages[0].max_length for source in (short, long)] == [4096, 8192]
    with pytest.raises(UserError, match=r"6 rows tried from .*long.jsonl, 6 would be skipped: .* Raise max_length"):
        version_of(long, tmp_path, max_length=4096)


def test_losing_rows_stops_a_run_or_is_in_its_warnings(tmp_path, capsys):
    rows = numbered_chats(range(20)) + [chat("v", "<video>Q", "A", videos=["a.mp4"])] * 3
    source = write_jsonl(tmp_path / "a.jsonl", [*rows, chat("long", "Q", "A", "Q", "x" * 200)])
    assert train_here(source, tmp_path / "out", model_folder(MODEL), "steps=6") == 2
    torch.distributed.destroy_process_group()
    assert "3 would be skipped: its rows are unfit. The row has `videos`" in capsys.readouterr().err
    assert (
        train_here(source, tmp_path / "out", model_folder(MODEL), "steps=6", "max_skipped=0.3", "held_out.share=0") == 0
    )
    skipped, shortened = json.loads((tmp_path / "out/manifest.json").read_text())["warnings"]
    assert "unfit" in skipped and "`videos`" in skipped and "lost their last exchanges" in shortened


def test_a_loss_that_the_sample_missed_stops_the_run_later(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jori.tasks.training.preparation.check_losses", lambda *_: None)
    source = write_jsonl(tmp_path / "a.jsonl", numbered_chats(range(20)) + [chat("long", "Q", "x" * 200)] * 10)
    assert train_here(source, tmp_path / "out", model_folder(MODEL), "steps=50") == 2
    torch.distributed.destroy_process_group()
    assert "its samples are too long. Raise max_length" in capsys.readouterr().err
