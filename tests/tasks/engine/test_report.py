import base64
import re

import numpy as np
import pytest

from jori.infra import storage
from jori.infra.runner import InProcess
from jori.tasks.engine.report import causes, summary
from jori.tasks.engine.report import charts as histogram
from jori.tasks.engine.report import images as thumbnails
from jori.tasks.engine.report.summary import Picture
from jori.tasks.engine.rules import Rule
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, photo, write_jsonl, write_report_again


def page_of(output, manifest):
    return storage.read(f"{output}/{manifest.report}").decode()


def written_again(output, manifest):
    write_report_again(output, manifest)
    return page_of(output, manifest)


def test_the_page_is_the_same_however_the_work_is_shared_out(tmp_path, monkeypatch):
    manifest = curate(EXAMPLE, tmp_path / "one", "shard_mb=0.004", "workers=1").manifest
    page = page_of(tmp_path / "one", manifest)
    assert len(manifest.tables["signals"].files) > 2
    other = curate(EXAMPLE, tmp_path / "many", "shard_mb=0.004", "workers=7", runner=InProcess(7)).manifest
    assert page_of(tmp_path / "many", other) == page

    monkeypatch.setattr(summary, "_ROWS_AT_ONCE", 1)
    for tasks in (2, 100):
        monkeypatch.setattr(summary, "_MOST_TASKS", tasks)
        assert written_again(tmp_path / "one", manifest) == page


def test_embedded_images_are_shown_from_either_store(tmp_path, folder):
    uri = "data:image/jpeg;base64," + base64.b64encode(photo()).decode()
    source = write_jsonl(tmp_path / "in" / "a.jsonl", [document("a", article(1), [uri])])
    page = page_of(folder, curate(source, folder).manifest)
    assert '<img src="data:image/webp' in page and article(1)[:30] in page


def test_images_that_have_gone_or_spoiled_do_not_fail_the_page(tmp_path):
    source = write_jsonl(tmp_path / "in" / "a.jsonl", [document("a", article(1), ["gone.jpg", "spoiled.jpg"])])
    for name in ("gone.jpg", "spoiled.jpg"):
        (source.parent / name).write_bytes(photo())
    manifest = curate(source, tmp_path / "out").manifest
    assert "cannot be opened" not in page_of(tmp_path / "out", manifest)
    (source.parent / "gone.jpg").unlink()
    (source.parent / "spoiled.jpg").write_bytes(photo()[:700])
    page = written_again(tmp_path / "out", manifest)
    assert "cannot be opened" in page and "<img" not in page


def test_the_forecast_of_a_rule_allows_for_the_stages_that_its_rows_never_reached(tmp_path):
    """One post in four has its image, among the short ones as among the long."""
    posts = [document(n, article(n, 3 if n < 20 else 12), ["gone.jpg" if n % 4 else "a.jpg"]) for n in range(40)]
    source = write_jsonl(tmp_path / "in" / "a.jsonl", posts)
    (source.parent / "a.jpg").write_bytes(photo())
    strict = curate(source, tmp_path / "out", "quality.min_words=250")
    page = page_of(tmp_path / "out", strict.manifest).partition('id="rule-quality.min_words"')[2]
    gained = len(curate(source, tmp_path / "out", "quality.min_words=null").kept) - len(strict.kept)
    assert abs(int(re.search(r"more kept without it<dd>about (\d+)", page)[1]) - gained) <= 1 and gained == 5
    assert "At most 20, which break no other rule but have yet to pass images." in page


def test_passages_keep_the_order_of_the_text_and_stay_short():
    rng = np.random.default_rng(0)
    for _ in range(200):
        text = "".join(map(chr, range(0x4E00, 0x4E00 + rng.integers(1, 9000))))  # each character once
        starts = rng.integers(len(text), size=rng.integers(1, 60)).tolist()
        spans = [(start, min(start + int(rng.integers(1, 200)), len(text))) for start in starts]
        shown = [
            (ord(char) - 0x4E00, marked)
            for part, marked in causes.passages(text, spans)
            for char in part
            if char >= "一"
        ]
        places, counted = [place for place, _ in shown], {place for span in spans for place in range(*span)}
        assert places == sorted(set(places)) and (min(starts), True) in shown and len(shown) < 2 * causes.SHOWN_CHARS
        assert {place for place, marked in shown if marked} <= counted


def test_beyond_the_budget_for_rereading_an_example_has_its_excerpt(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in" / "a.jsonl", [document("a", article(1, 12) + " Lorem ipsum")])
    manifest = curate(source, tmp_path / "out", TEXT_ONLY).manifest
    assert "<mark>Lorem ipsum" in page_of(tmp_path / "out", manifest)
    monkeypatch.setattr(causes, "_BUDGET_BYTES", source.stat().st_size - 1)
    assert "Lorem ipsum" not in (page := written_again(tmp_path / "out", manifest)) and article(1)[:30] in page


def test_a_run_that_keeps_nothing_has_a_page(tmp_path):
    source = write_jsonl(tmp_path / "in" / "a.jsonl", [document("a", "짧은 글입니다.")])
    manifest = curate(source, tmp_path / "out", TEXT_ONLY, "dedup.threshold=null", "quality.max_words=null").manifest
    page = page_of(tmp_path / "out", manifest)
    assert "0 of 1 document kept" in page and "짧은 글입니다." in page and "--set quality.max_words=null" in page


@pytest.mark.parametrize(("scale", "digits", "threshold"), [(0.02, 3, 0.05), (0.3, 2, 0.3), (3, 0, 4), (900, 0, 50)])
def test_each_bar_counts_exactly_the_values_between_its_edges(scale, digits, threshold):
    values = np.append(np.random.default_rng(0).exponential(scale, 3000).round(digits), [np.nan, 1e12])
    counts = sum((histogram.count(part, part > threshold) for part in np.array_split(values, 3)), histogram.Counts())
    chart = histogram.chart(counts, [Rule("stage.max_it", "it", "it", threshold)])
    assert len(chart.bars) > 10 and sum(bar.passing + bar.breaking for bar in chart.bars) == 3001
    line = chart.thresholds[0][0]
    for bar in chart.bars:
        own = values[(values >= bar.low) & (values < (bar.high or np.inf))]
        assert (bar.passing, bar.breaking) == ((own <= threshold).sum(), (own > threshold).sum())
        assert (not bar.passing or bar.x <= line) and (not bar.breaking or bar.x + bar.width >= line - 1)


def test_pictures_are_bounded_and_every_example_gets_its_first(tmp_path):
    groups = [[Picture(None, f"{row}-{n}.png", 50, 50, None) for n in range(3)] for row in range(150)]
    huge = Picture(None, "huge.png", 9000, 9000, None)
    tried = thumbnails.make_thumbnails(InProcess(), str(tmp_path), [[huge], *groups])
    assert len(tried) == 200 and "huge.png" not in tried and all(group[0].location in tried for group in groups)
