"""The report of the reasoning flow, as a person sees it in Chromium."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from jori.tasks.engine.report import summary
from jori.tasks.recipes.reasoning import generate
from tests.model_server import ModelServer
from tests.pdf_runs import mark
from tests.reasoning_runs import CAPTION, MODELS, continuation, letters, run_reasoning, script, write_photos, written
from tests.tasks.recipes.gui.test_report import MARKUP, lines

ADDED = f"I look again. {MARKUP} " + "".join(f"{mark(str(number))} " for number in range(400)) + "Now it is plain."


def open_report(chromium, source, output, *assignments, **replies):
    # Playwright's event loop runs in this thread, and the flow needs its own.
    with ModelServer(script(**replies), MODELS) as server, ThreadPoolExecutor(1) as thread:
        manifest = thread.submit(run_reasoning, source, output, server, *assignments).result().manifest
    page = chromium.new_page()
    page.goto((output / manifest.report).as_uri())
    return page, lambda name: pq.read_table([output / file for file in manifest.tables[name].files]).to_pylist()


def questions(call):
    """A pair of different ones on the cup, and else one question twice."""
    is_on_cup = call.text.count("cup") > call.text.count("laptop")
    return {"questions": [written(call), written(call, 1 if is_on_cup else 0)]}


def counted(call):
    counts = (3, 2, 1) if "I look again" in call.text else (1, 1, 0)
    return dict(zip(("subgoals", "verification", "backtracking"), counts, strict=True))


@pytest.fixture(scope="module")
def report(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    source = write_photos(folder, 7, size=(400, 300), caption=f"{MARKUP} {CAPTION}")
    (folder / "photos/6.jpg").write_bytes(b"no image")
    replies = {
        "Questions": questions,
        "Counted": counted,
        "expansion": lambda call: continuation(letters(call)[0], ADDED),
    }
    with pytest.MonkeyPatch.context() as patch:  # so that counts of several files and tasks are added up
        patch.setattr(generate, "_IMAGES_PER_BATCH", 2)
        patch.setattr(summary, "_ROWS_AT_ONCE", 1)
        assignments = "rollouts.count=3", "rollouts.max_solve_rate=0.9"
        return open_report(chromium, source, tmp_path_factory.mktemp("output"), *assignments, **replies)


def test_the_spread_of_questions(report):
    page, _ = report
    assert "6 images" in page.inner_text("#spread h4")
    # Of an image's six pairs, one is alike or two are; any other is 0.8 apart.
    assert lines(page, "#spread") == {
        "the caption only": ["24", "50.0%", "0.533", ""],
        "the caption and an object": ["24", "25.0%", "0.667", "1.2×"],
    }


def test_what_blind_rules_score(report):
    page, _ = report
    scores = lines(page, "#blind")
    assert scores["is longest"] == ["100.0%", "100.0%"] and scores["shares most words with the others"] == ["25.0%"] * 2


def test_dropped_replies_are_listed(chromium, tmp_path):
    three = {"Questions": lambda call: {"questions": [written(call, number) for number in range(3)]}}
    page, _ = open_report(chromium, write_photos(tmp_path / "in"), tmp_path / "out", "rollouts.count=1", **three)
    assert lines(page, "#dropped") == {"questions": ["surplus", "2"]}


def test_problems_that_went_as_too_easy_still_count_as_always_solved(report):
    page, rows = report
    assert any(row["reason"] == "too_easy" for row in rows("signals"))
    for level in ("single", "composed"):
        rates = [row["solve_rate"] for row in rows("signals") if row["level"] == level]
        times = Counter(round(rate * 3) for rate in rates if rate is not None)
        shares = [f"{times[count] / times.total():.1%}" for count in (3, 0)]
        assert page.locator(f"#solved-{level} dd").all_inner_texts() == [*shares, str(times.total())]
        titles = [bar.get_attribute("title") for bar in page.locator(f"#solved-{level} li").all()]
        assert titles == [f"Solved {count} times: {times[count]}" for count in range(4)]


def test_behaviours_before_and_after(report):
    page, _ = report
    assert "12 kept traces, model-labelled" in page.inner_text("#behaviours h4")
    assert lines(page, "#behaviours") == {
        "subgoals": ["1.00", "3.00", "3.0×"],
        "verification": ["1.00", "2.00", "2.0×"],
        "backtracking": ["0.00", "1.00", "–"],
        "all": ["2.00", "6.00", "3.0×"],
    }


@pytest.mark.parametrize(
    ("panel", "table", "column"),
    [("answers", "problems", "answer"), ("traces", "kept", "kind"), ("pairs", "preferences", "kind")],
)
def test_amounts_are_those_of_the_tables(report, panel, table, column):
    page, rows = report
    shown = Counter()
    for name, cells in lines(page, f"#{panel}").items():
        shown.update({(name, "single"): int(cells[0]), (name, "composed"): int(cells[1])})
    assert +shown == Counter((row[column], row["level"]) for row in rows(table))


def test_a_box_lies_on_its_object(report):
    example = report[0].locator(".example").first
    image = example.locator(".photo img").bounding_box()
    boxes = example.locator(".boxes rect").evaluate_all(
        "all => all.map(one => one.getBBox()).map(box => [box.x, box.y, box.width, box.height])"
    )
    assert example.locator(".boxes").bounding_box() == image
    assert list(itertools.chain(*sorted(boxes))) == pytest.approx([40, 60, 120, 150, 200, 30, 160, 210], abs=0.5)


def test_an_example_tells_its_parts_apart(report):
    page, rows = report
    assert page.locator(".example").count() == 4
    example = page.locator(".example").first
    own = [row for row in rows("kept") if row["image_id"] == example.locator("footer .id").inner_text()]
    short, cue, added = (example.locator(f".trace .{part}").first.inner_text() for part in ("short", "cue", "added"))
    assert (short, cue, "corrected") in [(row["short"], row["cue"], row["kind"]) for row in own]
    assert added.startswith(" I look again.") and added.endswith("Now it is plain.") and len(added) < 3000
    assert example.locator(".steps > *").count() == 2 and example.locator(".preference .card").count() == 2
    assert {text[4:] for text in page.locator(".right").all_inner_texts()} == {"the right one"}


def test_model_text_stays_text(report):
    page, _ = report
    assert MARKUP in page.locator(".caption").first.inner_text()
    assert MARKUP in page.locator(".trace .added").first.inner_text()
    assert not page.locator("script, img[onerror]").count()


def test_rejects_and_thresholds(report):
    page, rows = report
    assert "6.jpg" in page.inner_text("#rejects")
    measured = sum(row["similarity"] is not None for row in rows("signals"))
    assert f"{measured} measured" in page.inner_text("#signal-similarity h4")
    card = page.locator("#signal-similarity .breaks .card").first
    assert card.locator(".text").inner_text().splitlines()[0] in card.locator(".original").inner_text()


def test_a_run_that_keeps_nothing_says_why(chromium, tmp_path):
    source = write_photos(tmp_path / "in")
    page, _ = open_report(chromium, source, tmp_path / "out", "measures.images=0", rollout=lambda call: "Hm.")
    assert page.locator("#measures").get_by_text("Not measured").count() == 2
    assert "None was kept" in page.inner_text(".example")
    assert "What about thing" in page.inner_text("#rejects-rollouts-no_answer")
