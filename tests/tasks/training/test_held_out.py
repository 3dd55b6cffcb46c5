"""Whether a row is held out, or was trained on, goes by its content."""

import io
import json
import random
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image

from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.schemas.train import TrainSettings
from jori.tasks.export.write import prepare_export, write_export
from jori.tasks.training.data import datasets
from jori.tasks.training.data.datasets import sample_rows
from jori.tasks.training.data.fitting import fit_to_data
from jori.tasks.training.data.images import perceptual_hash
from jori.tasks.training.data.lanes import held_out_packs
from jori.tasks.training.held_out_loss import HeldOutLoss
from jori.tasks.training.history import KEYS_FILE, carried_keys
from jori.tasks.training.methods import base
from jori.tasks.training.preparation import prepare_training
from tests.gui_runs import run_gui, sample, screenshot, write_samples
from tests.helpers import TEXT_ONLY, article, curate, document, photo, read_table, write_jsonl
from tests.model_server import ModelServer
from tests.multi_image_runs import mixed_rows, run_twins, write_source
from tests.pdf_runs import run_pdf, script, write_pdfs
from tests.tasks.export.test_export import export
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
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 1500)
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
    monkeypatch.setattr("jori.tasks.training.preparation.check_skipped_rows", lambda *_: None)
    source = write_jsonl(tmp_path / "a.jsonl", numbered_chats(range(20)) + [chat("long", "Q", "x" * 200)] * 10)
    assert train_here(source, tmp_path / "out", model_folder(MODEL), "steps=50") == 2
    torch.distributed.destroy_process_group()
    assert "its samples are too long. Raise max_length" in capsys.readouterr().err


def trained(source, output, *assignments, model=None):
    assert train_here(source, output, model or model_folder(MODEL), *assignments) == 0
    return versions.current(str(output))


def photos_with_exif(folder, numbers):
    """All rows have the same text, so only the image tells them apart."""
    rows = []
    for number in numbers:
        exif, path = Image.Exif(), folder / f"{number}.jpg"
        exif.update({271: "Maker", 274: 6 if number % 2 else 1})  # a turned photo is encoded again by an export
        Image.open(screenshot(path.with_suffix(".png"), (64, 48), number)).save(path, exif=exif)
        rows.append(chat(f"r{number}", "<image>What is it?", "A screen.", images=[str(path)]))
    return rows


def test_rows_that_were_trained_on_in_an_export_are_not_scored_in_their_output(tmp_path):
    rows = photos_with_exif(tmp_path, range(16))
    export(write_output(tmp_path / "some", "multi-image", rows[:10]), "jsonl", tmp_path / "export")
    mixture = f"mixture=[{{source: {tmp_path}/export/data, image_root: {tmp_path}/export}}]"
    trained(tmp_path / "export/data", tmp_path / "out", "steps=6", "held_out.share=0", mixture)
    whole = write_output(tmp_path / "whole", "multi-image", rows)
    assert scored_ids(tmp_path / "out", whole) == {f"r{number}" for number in range(10, 16)}


def test_nor_are_screens_that_an_export_resized_and_gave_in_pixels(tmp_path):
    samples = [sample(f"s{number}", image=f"{number}.png") for number in range(9)]
    for name, count in (("some", 6), ("whole", 9)):
        screens = write_samples(tmp_path / f"{name}-in", samples[:count], size=(200, 130))
        run_gui(screens, tmp_path / name, None, "cross_check.enabled=false")
    write_export(InProcess(), prepare_export(f"{tmp_path}/some", "jsonl", f"{tmp_path}/export", "kept", "qwen2.5-vl"))
    mixture = f"mixture=[{{source: {tmp_path}/export/data, image_root: {tmp_path}/export}}]"
    trained(tmp_path / "export/data", tmp_path / "out", "steps=4", "max_length=512", "held_out.share=0", mixture)
    assert scored_ids(tmp_path / "out", tmp_path / "whole") == {"s6", "s7", "s8"}


def test_a_measured_row_is_not_trained_on_through_an_export_in_the_same_mixture(tmp_path, trained_on):
    rows = [
        row | chat(row["id"], "<image>Which?", f"The {chr(97 + n)}.", images=row["images"])
        for n, row in enumerate(photos_with_exif(tmp_path, range(20)))
    ]
    export(output := write_output(tmp_path / "data", "multi-image", rows), "jsonl", tmp_path / "export")
    mixture = [{"source": output}, {"source": f"{tmp_path}/export/data", "image_root": f"{tmp_path}/export"}]
    trained(output, tmp_path / "out", "steps=20", "held_out.packs=99", f"mixture={json.dumps(mixture)}")
    plan = plan_of(mixture=mixture, max_length=128, held_out={"share": 0.2, "packs": 99})
    measured = {text_of(sample) for pack in held_out_packs(plan, 0, encoder_of()) for sample in pack}
    assert measured and len(trained_on) == 20 - len(measured) and not measured & trained_on


def test_pdfs_that_were_rendered_at_another_size_are_known(tmp_path):
    with ModelServer(script()) as server:
        run_pdf(write_pdfs(tmp_path / "in", a=1, b=2), tmp_path / "first", server)
        second = run_pdf(write_pdfs(tmp_path / "in", c=1), tmp_path / "second", server, "render.longest_side=420")
    trained(tmp_path / "first", tmp_path / "out", "steps=4", "max_length=1024", "held_out.share=0")
    new = {row["id"] for row in second.kept if row["document"] == "c.pdf"}
    assert new and scored_ids(tmp_path / "out", tmp_path / "second") == new


def test_a_row_on_the_same_document_is_known_however_its_page_looks(tmp_path):
    def pages(name, seed, numbers):
        image = str(screenshot(tmp_path / f"{name}.png", (64, 48), seed))
        return write_jsonl(
            tmp_path / f"{name}.jsonl",
            [chat("", f"<image>{n}?", "A", images=[image], document="a.pdf") for n in numbers],
        )

    trained(pages("first", 1, [1]), tmp_path / "out", "steps=1", "held_out.share=0")
    plan = plan_of(pages("second", 2, [1, 2]), held_out={"share": 0.999})
    known = carried_keys(str(next(tmp_path.glob("out/versions/*/model"))))
    ((measured,),) = held_out_packs(plan, 0, encoder_of(), known)
    assert "2?" in text_of(measured)


@pytest.mark.parametrize("token", ["<전화번호>", "전화 생략"])
def test_documents_that_were_masked_with_another_token_are_known(tmp_path, token):
    rows = [document(f"d{n}", f"{article(n, 2)} 문의는 010-2345-67{n:02}로 하세요.") for n in range(8)]
    curate(write_jsonl(tmp_path / "a.jsonl", rows[:5]), tmp_path / "first", TEXT_ONLY)
    curate(write_jsonl(tmp_path / "b.jsonl", rows), tmp_path / "second", TEXT_ONLY, f"pii.tokens.phone={token}")
    trained(tmp_path / "first", tmp_path / "out", "steps=3", "max_length=2048", "held_out.share=0")
    assert scored_ids(tmp_path / "out", tmp_path / "second") == {"d5", "d6", "d7"}


@pytest.mark.parametrize("seed", range(20))
def test_a_perceptual_hash_survives_resizing_and_encoding_and_tells_screens_apart(tmp_path, seed):
    image, other = (Image.open(screenshot(tmp_path / f"{n}.png", seed=n)) for n in (seed, seed + 100))
    scale = random.Random(seed).uniform(0.5, 2)
    image.resize((round(320 * scale), round(200 * scale))).save(file := io.BytesIO(), "JPEG", quality=70)
    distances = [(perceptual_hash(image) ^ perceptual_hash(copy)).bit_count() for copy in (Image.open(file), other)]
    assert distances[0] <= 6 < distances[1]


@pytest.mark.parametrize("has_late_image", [False, True])
def test_a_conversation_that_is_stored_once_per_turn_is_on_one_side(tmp_path, trained_on, has_late_image):
    rows = []
    for number in range(20):
        images = [picture(tmp_path / f"{number}.png", 40 + number)] * has_late_image
        turns = f"({number})?", f"It is {number}.", "<image>" * has_late_image + "And?", "No more."
        rows += [chat("", *turns[:2]), chat("", *turns, images=images)]
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    trained(source, tmp_path / "out", "steps=16", "held_out.packs=99")
    plan = plan_of(source, max_length=128, held_out={"share": 0.2, "packs": 99})
    measured = {text_of(sample) for pack in held_out_packs(plan, 0, encoder_of()) for sample in pack}
    assert measured and trained_on and not any(row.strip() in text for row in measured for text in trained_on)


def test_document_numbers_count_only_in_data_that_shares_rows(tmp_path):
    def numbered(name, numbers):
        return write_jsonl(
            tmp_path / name, [row | {"document": n % 10 + 1} for n, row in enumerate(numbered_chats(numbers))]
        )

    trained(numbered("a.jsonl", range(20)), tmp_path / "parent", "steps=6", "held_out.share=0")
    settings = "steps=1", "held_out.share=0.5"
    unrelated = trained(numbered("b.jsonl", range(50, 80)), tmp_path / "b", *settings, model=tmp_path / "parent")
    assert unrelated.training.held_out_loss and not unrelated.warnings
    extended = trained(numbered("c.jsonl", range(40)), tmp_path / "c", *settings, model=tmp_path / "parent")
    assert not extended.training.held_out_loss and "has already learned all rows" in extended.warnings[0]


def test_a_run_without_held_out_rows_says_why_before_it_trains(tmp_path, capsys):
    few = trained(conversations(tmp_path / "few", 20), tmp_path / "a", "steps=1", "held_out.share=0.001")
    assert few.warnings == [
        "No held-out figures are measured, since held_out.share=0.001 drew no row from so little data. Raise it."
    ]
    assert "No held-out figures" in capsys.readouterr().err.partition("Step 1")[0]
    logo = picture(tmp_path / "logo.png")
    rows = [chat("", f"<image>{number}?", "A", images=[logo]) for number in range(30)]
    (warning,) = trained(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "b", "steps=1").warnings
    assert "30 rows of the data form only 1 such group" in warning


@pytest.mark.parametrize("seed", range(3))
def test_the_default_length_fits_long_rows_in_one_file_of_many(tmp_path, seed):
    for file in range(40):
        rows = [chat("", f"{file} {number}?", "x" * (6000 if file == 7 else 5)) for number in range(20)]
        write_jsonl(tmp_path / f"in/{file:02}.jsonl", rows)
    assert version_of(tmp_path / "in", tmp_path, seed=seed).plan.stages[0].max_length == 7168


@pytest.mark.parametrize("seed", range(4))
def test_the_sample_weighs_every_row_alike_whatever_its_file(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 2000)
    rng = random.Random(seed)
    sizes = {file: rng.choice([3, 40, 900]) for file in range(12)}
    for file, size in sizes.items():
        write_jsonl(tmp_path / f"{file}.jsonl", [chat(str(file), "Q", "x" * (1 + 20 * file))] * size)
    taken = [int(entry.row["id"]) for entry in sample_rows(plan_of(tmp_path).datasets[0])]
    for file, size in sizes.items():
        assert taken.count(file) / len(taken) == pytest.approx(size / sum(sizes.values()), abs=0.02)


@pytest.mark.parametrize("is_in_one_file", [False, True])
def test_a_loss_under_the_limit_does_not_stop_a_run(tmp_path, is_in_one_file):
    rows = [chat("", f"{n}?", "" if (n < 40 if is_in_one_file else n % 25 == 0) else "xyz " * 20) for n in range(1000)]
    for file in range(25):
        write_jsonl(tmp_path / f"in/{file:02}.jsonl", rows[40 * file : 40 * file + 40])
    stage, _ = trained(tmp_path / "in", tmp_path / "out", "steps=4", "packs_a_step=12", "held_out.share=0").stages
    assert 0 < stage.rejected < 0.1 * stage.entered


def test_nor_do_a_few_missing_images_and_no_count_exceeds_the_rows_read(tmp_path):
    image = picture(tmp_path / "a.png")
    rows = [
        chat("", f"<image>{n}?", "xyz " * 15, "More?", "x" * 200, images=["gone.png" if n % 140 == 0 else image])
        for n in range(1000)
    ]
    manifest = trained(
        write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", "steps=1", "packs_a_step=24", "held_out.share=0"
    )
    stage, _ = manifest.stages
    assert stage.reasons["unreadable_image"] > 3
    assert (
        f"Of {stage.entered:,} rows read, {stage.entered - stage.rejected:,} lost their last" in manifest.warnings[-1]
    )


def test_the_counts_of_a_finished_run_are_those_of_the_rows_in_its_packs(tmp_path):
    rows = [chat("", f"{n}?", "" if n % 50 == 0 else "xyz " * (n % 20 + 1)) for n in range(400)]
    settings = "stages=[{steps: 2}, {steps: 1}]", "packs_a_step=2", "held_out.share=0"
    with mock.patch.object(base, "measure", wraps=base.measure) as measure:
        manifest = trained(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "out", *settings)
    learned = [row for call in measure.call_args_list for loaded in call.args[1] for row in loaded.pack]
    read, train = manifest.stages
    assert read.rejected and train.entered == read.entered - read.rejected
    assert train.entered - train.reasons["read_ahead"] == len(learned)
    assert manifest.training.tokens == sum(len(row.tokens) for row in learned)
