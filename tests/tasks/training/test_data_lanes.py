import gzip
import json
import random
import statistics
from collections import Counter

import pytest

from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.tasks.training.data import datasets
from jori.tasks.training.data.datasets import Cursor, ShuffledRows
from jori.tasks.training.data.lanes import Packer, held_out_packs
from jori.tasks.training.data.plan import Plan
from jori.tasks.training.packs import image_tokens
from tests.tasks.training.data_inputs import chat, document, encoder_of, packs_of, picture, plan_of, write_output


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 1500)
    monkeypatch.setattr(datasets, "_WINDOW_CHUNKS", 3)
    monkeypatch.setattr(datasets, "_GROUP_FILES", 3)


def chats(name, count, longest=60):
    rng = random.Random(name)
    return [chat(f"{name}{number}", f"Q{number}", "x" * rng.randint(1, longest)) for number in range(count)]


def plain(packs):
    return [[(sample.id, sample.tokens.tolist(), sample.images) for sample in pack] for pack in packs]


def epoch_of(plan, lane, epoch):
    own = ShuffledRows(plan.datasets[0], (plan.seed,), lane, plan.lanes)
    return [entry.row["id"] for place in own.windows_from(Cursor(epoch)) for entry in own.rows(*place[:3])]


@pytest.mark.parametrize(("rows", "count", "lanes"), [(3, 1, 8), (50, 2, 3), (600, 1, 2), (600, 7, 3), (200, 40, 4)])
def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path, rows, count, lanes):
    kept = chats("a", rows)
    plan = plan_of(write_output(tmp_path, "multi-image", kept, count), packs_a_step=lanes)
    epochs = [[epoch_of(plan, lane, epoch) for lane in range(lanes)] for epoch in range(3)]
    for epoch in epochs:
        assert Counter(id for lane in epoch for id in lane) == Counter(row["id"] for row in kept)
    assert epochs[0] != epochs[1] != epochs[2]
    assert all(packs_of(plan, 1, lane)[0] for lane in range(lanes))


def test_one_sorted_file_is_shuffled_from_end_to_end(tmp_path):
    source = write_output(tmp_path, "multi-image", chats("a", 1000))
    starts = [int(id[1:]) for seed in range(8) for id in epoch_of(plan_of(source, seed=seed), 0, 0)[:20]]
    assert 350 < sum(starts) / len(starts) < 650


@pytest.mark.parametrize("seed", range(2))
def test_a_lane_resumes_exactly_at_any_pack(folder, seed):
    image = (picture(f"{folder}/a.png"), 40, 30)
    long = [document(f"d{number}", "y" * 90 * number + "z", image, "End.") for number in range(9)]
    users = [json.dumps(row | {"images": ["a.png"]}) for row in chats("u", 40)]
    storage.write(f"{folder}/a.jsonl.gz", gzip.compress("\n".join(users).encode()))
    storage.write(f"{folder}/b.json", f"[{','.join(users)}]".encode())
    sources = [write_output(f"{folder}/d", "interleaved", long, 2), f"{folder}/*.json*"]
    plan = plan_of(mixture=[{"source": source} for source in sources], seed=seed, packs_a_step=2)
    plan = Plan.model_validate_json(plan.model_dump_json())
    lane, states, packs = Packer(plan, 0, 1, encoder_of(), None), [], []
    for _ in range(14):
        states.append(lane.state())
        packs.append(lane.next_pack()[0])
    for number in range(0, 12, 5 if storage.is_remote(folder) else 1):
        resumed = Packer(plan, 0, 1, encoder_of(), json.loads(json.dumps(states[number])))
        assert plain(resumed.next_pack()[0] for _ in range(2)) == plain(packs[number : number + 2])
        assert resumed.state() == states[number + 2]


@pytest.mark.parametrize("seed", range(3))
def test_packs_are_nearly_full_and_ingredients_hold_their_shares_of_tokens(tmp_path, seed):
    share = random.Random(seed).uniform(0.15, 0.85)
    short = write_output(tmp_path / "s", "multi-image", chats("s", 50, 20))
    long = write_output(tmp_path / "l", "multi-image", chats("l", 200, 400))
    mixture = [{"source": short, "share": 10 * share}, {"source": long, "share": 10 - 10 * share}]
    packs, tokens = packs_of(plan_of(mixture=mixture, seed=seed, max_length=1024), 80), Counter()
    for pack in packs:
        assert sum(len(sample.tokens) for sample in pack) <= 1024
        for sample in pack:
            tokens[sample.id[0]] += len(sample.tokens)
    assert tokens.total() > 0.98 * 80 * 1024
    assert tokens["s"] / tokens.total() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("seed", range(2))
def test_packs_have_more_even_shares_of_images_than_in_the_order_of_reading(tmp_path, seed):
    image = picture(tmp_path / "a.png", 64)
    rows = chats("text", 200, 30) + [chat(f"{number}", "<image>Q", "A", images=[image]) for number in range(100)]
    plan = plan_of(write_output(tmp_path / "data", "multi-image", rows), seed=seed, max_length=512, packs_a_step=1)
    spreads = []
    released_state = {"places": [list(Cursor())], "drawn": [0], "waiting": []}
    for state in (None, released_state):
        lane = Packer(plan, 0, 0, encoder_of(), state)
        packs = [lane.next_pack()[0] for _ in range(30)]
        spreads.append(statistics.stdev(map(image_tokens, packs)))
        assert sum(len(sample.tokens) for pack in packs for sample in pack) > 0.95 * 30 * 512
    assert spreads[0] < 0.8 * spreads[1], spreads


def test_packing_loses_no_row_and_a_fraction_is_the_same_in_each_epoch(tmp_path):
    source = write_output(tmp_path, "multi-image", chats("a", 200), 3)
    for fraction, least, most in ((1, 200, 200), (0.3, 40, 80)):
        packs = packs_of(plan_of(mixture=[{"source": source, "fraction": fraction}], max_length=1024), 40)
        seen = Counter(sample.id for pack in packs for sample in pack)
        assert least <= len(seen) <= most
        assert max(seen.values()) - min(seen.values()) <= 2


@pytest.mark.parametrize("seed", range(2))
def test_what_belongs_together_is_held_out_together_in_every_table_and_stage(tmp_path, seed):
    def rows(name, columns):
        return [
            chat(f"{name}{group}/{one}", "<image>Q", "A", **{"images": [shots[0]]} | columns(group, one))
            for group in range(20)
            for one in range(2)
        ]

    shots = [picture(tmp_path / f"{number}.png", 40 + number) for number in range(20)]
    documents = [{"id": f"{group}.pdf", "images": [shot]} for group, shot in enumerate(shots)]
    pdf = rows("p", lambda group, _: {"document": f"{group}.pdf"})
    pages = [row | {"id": row["id"] + "page"} for row in pdf]
    gui = rows("g", lambda group, _: {"images": [shots[group]], "width": 40, "height": 30})
    twins = rows("t", lambda group, one: {"counterpart": f"t{group}/{1 - one}"})
    mixture = [
        {"source": write_output(tmp_path / "p", "pdf", pdf, pages=pages, documents=documents)},
        {"source": str(tmp_path / "p"), "table": "pages"},
        {"source": write_output(tmp_path / "g", "gui", gui)},
        {"source": write_output(tmp_path / "t", "multi-image", twins)},
    ]
    plan = plan_of(mixture=mixture, seed=seed, held_out={"share": 0.3, "packs": 99}, stages=[{}, {"max_length": 1024}])
    held = [[sample.id for pack in held_out_packs(plan, stage, encoder_of()) for sample in pack] for stage in range(2)]
    trained = {sample.id for pack in packs_of(plan, 25, stage=1) for sample in pack}
    assert sorted(held[0]) == sorted(set(held[1]))
    assert len(held[0]) + len(trained) == 160
    assert {id[0] for id in held[0]} == {"p", "g", "t"}
    assert not {id.split("/")[0] for id in held[0]} & {id.split("/")[0] for id in trained}
    assert len(held_out_packs(plan_of(mixture=mixture, held_out={"share": 0.5, "packs": 2}), 0, encoder_of())) == 2


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (chat("a", "Q", "x" * 300), {}, "lower images.max_pixels"),
        (chat("a", "<image>", "A", images=["gone.png"]), {}, "gone.png is missing"),
        (chat("a", "<image>", "A"), {}, r"marks \(1\) and images \(0\)"),
        (chat("a", "Q", "A"), {"held_out": {"share": 0.999}}, "held out"),
    ],
)
def test_data_with_nothing_usable_names_the_cause(tmp_path, row, settings, message):
    with pytest.raises(UserError, match=message):
        packs_of(plan_of(write_output(tmp_path, "multi-image", [row]), packs_a_step=4, **settings), 1)


def test_one_usable_row_among_bad_ones_feeds_every_lane(tmp_path):
    rows = [chat("good", "Q", "A"), *(chat(f"{number}", "Q", "x" * 300) for number in range(4))]
    plan = plan_of(write_output(tmp_path, "multi-image", rows), packs_a_step=6, max_length=32)
    for lane in range(6):
        pack, skipped = Packer(plan, 0, lane, encoder_of(), None).next_pack()
        assert {sample.id for sample in pack} == {"good"}
        assert set(skipped) == {"too_long"}


def test_a_plan_reads_its_own_version_and_notices_changed_files(tmp_path):
    plan = plan_of(write_output(tmp_path / "o", "multi-image", chats("old", 5)))
    write_output(tmp_path / "o", "multi-image", chats("new", 5), version="1" * 16)
    assert all(sample.id.startswith("old") for sample in packs_of(plan, 1)[0])
    (file := tmp_path / "a.jsonl").write_text(json.dumps(chat("a", "Q", "A")))
    plan = plan_of(file)
    file.write_text(json.dumps(chat("a", "Q", "Another")))
    with pytest.raises(RunError, match="changed"):
        packs_of(plan, 1)
