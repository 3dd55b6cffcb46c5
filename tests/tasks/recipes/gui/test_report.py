"""The report of the gui flow, as a person sees it in Chromium."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from jori.flows.catalog import load
from jori.schemas.manifest import Stage
from jori.tasks.engine.report.summary import Summary
from jori.tasks.engine.rules import Rule, apply_rules
from jori.tasks.recipes.gui.report import shares_by_dataset
from tests import gui_runs
from tests.gui_runs import MODELS, as_told, run_gui, write_samples
from tests.helpers import write_report_again
from tests.model_server import ModelServer

MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>{{ 7*7 }}"
FAR, ELSEWHERE, NEAR = (0.1, 0.2), (0.9, 0.8), (0.52, 0.5)
ALL = "cross_check.classify_all=true"
sample = partial(gui_runs.sample, first=NEAR, second=NEAR)


def open_report(chromium, source, output, *assignments):
    # Playwright's event loop runs in this thread, and the flow needs its own.
    with ModelServer(as_told, MODELS) as server, ThreadPoolExecutor(1) as thread:
        result = thread.submit(run_gui, source, output, server, *assignments).result()
    page = chromium.new_page()
    page.goto((output / result.manifest.report).as_uri())
    return page


def report_after_a_plugin(output, manifest, ids, monkeypatch):
    """Marks the rows with these ids as rejected by a plugin's signal, and gives the HTML of the report on that."""
    rule, recipe = Rule("signals.casino.max", "casino", "casino", 0), load(manifest.flow, "recipe")
    for file in manifest.tables["signals"].files:
        signals = pq.read_table(output / file)
        values = pc.cast(pc.is_in(signals["id"], pa.array(ids)), pa.float64())
        is_judged = pc.is_in(signals["id"], pq.read_table(output / file.replace("signals", "kept"))["id"])
        pq.write_table(
            apply_rules(signals.append_column("casino", pc.if_else(is_judged, values, None)), [rule]), output / file
        )
    last = manifest.stages[-1]
    counts = {"entered": last.entered - last.rejected, "rejected": len(ids), "reasons": {"casino": len(ids)}}
    manifest.stages.append(Stage(name="signals", unit=last.unit, **counts))
    manifest.settings["signals"] = {"casino": {"max": 0}}
    monkeypatch.setattr(recipe, "rules", lambda self, built_in=recipe.rules: [*built_in(self), rule])
    write_report_again(output, manifest)
    return (output / manifest.report).read_text()


def lines(page, selector):
    rows = page.locator(f"{selector} tr:has(td)").all()
    return {cells[0]: cells[1:] for row in rows if (cells := row.locator("th, td").all_inner_texts())}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    marked = sample("b", first=FAR, second=FAR, image="t.png")
    rows = [
        *(sample(f"a{number}", domain="web") for number in range(4)),
        sample("c1", second=None),
        sample("c2", first=FAR, box=[0.4, 0.45, 0.6, 0.55]),
        marked | {"instruction": f"{marked['instruction']} {MARKUP} 010-2345-6789"},
        sample("d", first=FAR, second=ELSEWHERE, image="t.png"),
        sample("referring", task="referring"),
        sample("gone", image="missing.png"),
        [],
    ]
    write_samples(folder, rows, "one.jsonl")
    return write_samples(folder, [sample("c3", first=FAR), sample("u", first=None, second=FAR)], "two.jsonl")


@pytest.fixture(scope="module")
def page(chromium, source, tmp_path_factory):
    return open_report(chromium, source, tmp_path_factory.mktemp("output"), ALL, "shard_mb=0.001")


def test_a_screenshot_counts_once_in_a_line_however_it_is_shared(page):
    assert lines(page, "#by-none") == {"all": ["3", "12", "4.0", "1", "8", "8.0"]}
    assert list(lines(page, "#by-dataset").values()) == [
        ["3", "10", "3.3", "1", "7", "7.0"],
        ["1", "2", "2.0", "1", "1", "1.0"],
    ]
    assert lines(page, "#by-task")["referring"] == ["1", "1", "1.0", "1", "1", "1.0"]
    assert lines(page, "#by-domain")["web"] == ["1", "4", "4.0", "1", "4", "4.0"]
    assert list(lines(page, "#unchecked").values()) == [["1", "1"]]


def test_shares_are_exact_when_all_were_classified(page):
    overall, _, second = lines(page, "#shares").values()
    assert overall == ["10", "40.0%", "30.0%", "10.0% (1)", "10.0% (1)", "10.0% (1)", "50.0%", "60.0%", "exact"]
    assert second == ["2", "0.0%", "50.0%", "0.0% (0)", "0.0% (0)", "50.0% (1)", "0.0%", "50.0%", "exact"]
    assert page.locator("#no-point b").all_inner_texts() == ["1", "1"] and not page.locator("#estimated").count()


def test_unaudited_samples_are_shared_out_like_the_audited_ones():
    tally = Counter(
        {
            ("big", "A/C", False, True, False, None): 76,
            ("big", "A", True, True, False, False): 3,
            ("big", "C", True, True, False, False): 1,
            ("big", "C", True, False, False, False): 2,
            ("big", "C", False, False, False, False): 18,
            ("small", "A/C", False, True, False, None): 4,
        }
    )
    shares = shares_by_dataset(Summary({"outcomes": tally}))
    assert shares["big"][:4] == (Counter(A=60, C=40), 80, 80, 4)
    assert shares["small"][:4] == (Counter({"A/C": 4}), 4, None, 0)
    assert shares[None].outcomes == Counter(A=63, C=41)


def test_an_estimate_is_called_one(chromium, tmp_path):
    source = write_samples(tmp_path / "in", [sample(f"s{number}") for number in range(150)])
    page = open_report(chromium, source, tmp_path / "out")
    assert lines(page, "#shares")["all"][:3] == ["150", "≈ 100.0%", "≈ 0.0%"]
    assert page.locator("#estimated").is_visible() and page.locator("#type-A-C .sample").count() == 4


def centre(locator):
    box = locator.evaluate("one => one.getBoundingClientRect().toJSON()")
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_marks_lie_on_their_places_also_when_enlarged(page):
    example = page.locator("#type-D .sample")
    for _ in ("as it is", "enlarged"):
        image = example.locator("img").bounding_box()
        for who, (x, y) in {"label": (0.5, 0.5), "first": FAR, "second": ELSEWHERE}.items():
            expected = image["x"] + x * image["width"], image["y"] + y * image["height"]
            assert centre(example.locator(f".marks .{who} path")) == pytest.approx(expected, abs=1.5)
        example.locator(".screen").click()
    assert page.locator("#type-C .marks .label rect").count() == 1
    assert page.locator("#type-unverified .marks .first").count() == 0
    assert "gave no point" in page.locator("#type-unverified .legend .first").inner_text()


def test_an_instruction_stays_text_and_is_masked(page):
    assert page.locator("#type-B .text").inner_text().endswith(f"{MARKUP} [PHONE]")
    assert page.locator("script, [onerror]").count() == 0 and page.evaluate("window.ran") is None


def test_an_action_is_shown_with_its_sample_and_masked(chromium, tmp_path):
    def step(id, action):
        turns = [{"from": "human", "value": f"<image>Open {id} 0.9/0.9 0.9/0.1 now"}, {"from": "gpt", "value": action}]
        return {"id": id, "image": "s.png", "conversations": turns}

    rows = [step("click", "pyautogui.click(x=0.25, y=0.5)"), step("type", "pyautogui.write(message='010-2345-6789')")]
    page = open_report(chromium, write_samples(tmp_path / "in", rows), tmp_path / "out")
    assert page.locator("#type-D .action").inner_text() == "click(<point>0.25, 0.5</point>)"
    assert re.fullmatch(r"\w+\(.*\[PHONE\].*\)", page.locator("#not-checked .action").inner_text())


def test_unusable_samples_are_named(page):
    assert "missing.png" in page.locator("#unusable-missing").inner_text()
    assert "one.jsonl:11" in page.locator("#unusable").inner_text()


def test_the_first_stage_alone_has_no_shares(chromium, source, tmp_path):
    page = open_report(chromium, source, tmp_path, "cross_check.enabled=false")
    assert lines(page, "#by-none")["all"][4] == "11" and not page.locator("#cross-check, #examples").count()


def test_many_datasets_leave_the_tables_short(chromium, tmp_path):
    for number in range(53):
        write_samples(tmp_path / "in", [sample(f"s{number}")], f"set{number}x.jsonl")
    page = open_report(chromium, tmp_path / "in", tmp_path / "out", ALL)
    for table in ("#by-dataset", "#shares"):
        assert list(lines(page, table))[-1] == "and 3 smaller ones"


def test_a_screenshot_counts_as_kept_after_a_plugin_rejected_the_sample_that_stood_for_it(tmp_path, monkeypatch):
    source = write_samples(tmp_path / "in", [sample(f"s{number}") for number in range(5)])
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(run_gui, source, tmp_path / "out", None, "cross_check.enabled=false").result()
    ids = [row["id"] for row in result.signals if row["opens_image"]]
    html = report_after_a_plugin(tmp_path / "out", result.manifest, ids, monkeypatch)
    overall = html.partition('id="by-none"')[2].partition("</tbody>")[0]
    assert re.findall(r'class="n">([\d.]+)', overall) == ["1", "5", "5.0", "1", "4", "4.0"]
    assert "rejected: casino" in html
