"""The recipe's verdicts and tables, on Ray's stand-in."""

import json
import unicodedata

import pyarrow.parquet as pq
import pytest

from jori.infra.errors import UserError
from jori.infra.runner import InProcess
from jori.schemas.tables import DOCUMENTS, REJECTED
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, write_jsonl

ENGLISH = """The market opens before dawn, and the first stalls to fill are those that sell fish.
Buyers walk between the rows with small lamps and decide quickly what they want to carry home.
By seven the vegetable sellers have arrived from the farms along the northern river.
They stack cabbages into towers that look certain to fall, although none ever does.
Around noon the whole street smells of frying batter, and office workers queue for lunch.
Everything is washed down in the evening, so that tomorrow can begin with clean stones."""


def verdicts(tmp_path, texts, *assignments):
    write_jsonl(tmp_path / "in/a.jsonl", [document(name, text) for name, text in texts.items()])
    return curate(tmp_path / "in", tmp_path / "out", TEXT_ONLY, *assignments)


def test_the_example_trips_every_stage_and_every_row_ends_once(tmp_path):
    result = curate(EXAMPLE, tmp_path)
    stages = result.manifest.stages
    assert [stage.name for stage in stages if not stage.rejected] == ["pii"]
    assert "[PHONE]" in str(result.kept)
    ids = [row["id"] for row in result.kept + result.rejected]
    assert len(ids) == len(set(ids)) == stages[0].entered == len((EXAMPLE / "posts.jsonl").read_text().splitlines())
    assert [stage.entered - stage.rejected for stage in stages] == [*(s.entered for s in stages[1:]), len(result.kept)]


def test_a_rejected_row_says_why_and_where(tmp_path):
    (row,) = verdicts(
        tmp_path, {"good": article(0), "short": "오늘은 날씨가 맑아서 공원을 걸었다.\n"}, *NO_REPETITION
    ).rejected
    assert row == {
        "id": "short",
        "source_file": "a.jsonl",
        "source_row": 2,
        "stage": "quality",
        "reason": "too_few_words",
        "value": 11,
        "threshold": 50,
        "duplicate_of": None,
        "detail": None,
        "excerpt": "오늘은 날씨가 맑아서 공원을 걸었다.\n",
    }


NO_REPETITION = [f"repetition.max_top_{n}gram=null" for n in (2, 3, 4)]


def test_agreement_with_stock_datatrove(shared, tmp_path):
    result = curate(shared / "data/interleaved", tmp_path, TEXT_ONLY)
    peer = [line.split("\t") for line in (shared / "peers/datatrove_verdicts.tsv").read_text().splitlines()]
    kept = set(result.kept_ids)
    assert len(result.signals) == 2870
    assert sum((name in kept) == (stage == "kept") for name, stage, _ in peer) / len(peer) >= 0.98


def test_korean_prose_around_code_passes_with_the_code_intact(tmp_path):
    code = "def wash(rice):\n    for grain in rice:\n        if grain.is_clean:\n            yield grain\n    return"
    text = f"{article(0, 1)}\n\n{code}\n\n{article(1, 2)}"
    assert verdicts(tmp_path, {"code": text}).kept[0]["texts"] == [text]


def test_the_english_preset(tmp_path):
    texts = {"english": ENGLISH, "korean": article(0)}
    assert verdicts(tmp_path, texts).reasons == {"english": ("language", "other_language")}
    assert verdicts(tmp_path, texts, "preset=english").reasons == {"korean": ("language", "other_language")}


def test_an_unknown_language_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"language.code cannot be 'kor'.* ko "):
        verdicts(tmp_path, {"a": article(0)}, "language.code=kor")


def test_decomposed_hangul_is_the_same_text(tmp_path):
    result = verdicts(tmp_path, {"a-nfd": unicodedata.normalize("NFD", article(0)), "b-nfc": article(0)})
    assert [row["texts"] for row in result.kept] == [[article(0)]]
    assert [(row["stage"], row["value"]) for row in result.rejected] == [("dedup", 1)]


def test_windows_line_ends_change_no_signal(tmp_path):
    paragraphs = [article(0, 1)] * 5
    unix, windows = verdicts(tmp_path, {"a": "\n\n".join(paragraphs), "b": "\r\n\r\n".join(paragraphs)}).signals
    assert unix | {"id": "b", "source_row": 2} == windows
    assert (unix["reason"], unix["value"]) == ("duplicate_paragraphs", 0.8)


def test_freakish_texts_cost_only_themselves(tmp_path):
    texts = {
        "emoji": "😀" * 1000 + " 끝",
        "dots": "user@example.com " + "a." * 100_000,
        "endless": "김치" * 40_000,
        "empty": "",
        "marks": "a" + "\u0301" * 500_000 + "\u0316" * 500_000,
        "good": article(0),
    }
    result = verdicts(tmp_path, texts)
    assert result.kept_ids == ["good"] and len(result.rejected) == 5
    assert result.rejected[1]["excerpt"].startswith("[EMAIL] a.a.")


def test_a_document_over_the_limit_is_rejected_with_the_limit(tmp_path):
    (row,) = verdicts(tmp_path, {"huge": "a " * 2_500_001, "good": article(0)}).rejected
    assert (row["id"], row["stage"], row["detail"]) == (
        "huge",
        "read",
        "The text is over the limit of 5,000,000 characters.",
    )


def test_every_file_has_the_one_schema_even_when_a_table_is_empty(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/0.jsonl").touch()
    for shard, meta in enumerate([{"url": None}, {"url": "https://example.com"}, {"url": 7, "new": [1]}], 1):
        write_jsonl(tmp_path / f"in/{shard}.jsonl", [document(shard, article(shard), meta=meta)])
    result = curate(tmp_path / "in", tmp_path / "out", TEXT_ONLY)
    version = tmp_path / "out/versions" / result.manifest.version
    assert pq.read_table(version / "kept").schema == DOCUMENTS and result.kept_ids == ["1", "2", "3"]
    assert pq.read_table(version / "rejected").schema == REJECTED and not result.rejected
    assert json.loads(result.kept[2]["metadata"]) == {"meta": {"url": 7, "new": [1]}}


def test_ids_are_unique_strings_and_the_same_in_any_order(tmp_path):
    rows = [document(name, article(seed)) for seed, name in enumerate([0, 7, "x", "x", "x", "7"])]
    write_jsonl(tmp_path / "one/a.jsonl", [*rows, document(None, article(9))])
    for shard, row in enumerate(reversed(rows)):
        write_jsonl(tmp_path / f"many/{shard}.jsonl", [row])
    one, many = (
        {row["id"]: row["texts"] for row in curate(tmp_path / name, tmp_path / f"{name}-out", TEXT_ONLY).kept}
        for name in ("one", "many")
    )
    assert one == many | {"a.jsonl:7": [article(9)]}
    assert sorted(name.partition("~")[0] for name in many) == ["0", "7", "7", "x", "x", "x"] and "x" in many


def test_a_suffix_never_takes_an_id_that_is_in_use(tmp_path):
    rows = [document("x", article(0)), document("x", article(1))]
    first = curate(write_jsonl(tmp_path / "a/a.jsonl", rows), tmp_path / "first", TEXT_ONLY)
    rows.append(document(first.kept_ids[1], article(2)))
    second = curate(write_jsonl(tmp_path / "b/a.jsonl", rows), tmp_path / "second", TEXT_ONLY)
    assert len(set(second.kept_ids)) == 3 and second.kept[2]["id"] == first.kept_ids[1]


def test_copies_name_the_final_id_of_the_row_that_stays(tmp_path):
    rows = [document("same", article(seed % 3)) for seed in range(9)]
    result = curate(write_jsonl(tmp_path / "in/a.jsonl", rows), tmp_path / "out", TEXT_ONLY)
    texts = {row["id"]: row["texts"][0] for row in result.kept}
    assert len(texts) == 3 and len(result.rejected) == 6
    assert all(texts[row["duplicate_of"]].startswith(row["excerpt"][:-1]) for row in result.rejected)


def test_dedup_can_be_turned_off(tmp_path):
    assert verdicts(tmp_path, {"a": article(0), "b": article(0)}, "dedup.threshold=null").kept_ids == ["a", "b"]


@pytest.mark.parametrize("shard_mb", [32, 0.1])
def test_a_large_bad_first_row_costs_only_itself(tmp_path, shard_mb):
    source = write_jsonl(tmp_path / "in/a.jsonl", [{"html": "x" * 2_000_000}, document("good", article(0))])
    result = curate(source, tmp_path / "out", TEXT_ONLY, f"shard_mb={shard_mb}")
    assert (result.kept_ids, result.reasons) == (["good"], {"a.jsonl:1": ("read", "unknown_layout")})


def test_very_short_rows_are_cut_into_shards_by_their_count(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in/a.jsonl", [document(n, article(n, 3 if n == 9 else 5)) for n in range(12)])
    looser = curate(source, tmp_path / "a", TEXT_ONLY)
    tighter = curate(source, tmp_path / "a", TEXT_ONLY, "sentences.min_sentences=15")
    monkeypatch.setattr("jori.tasks.engine.shards.ROWS_PER_SHARD", 4)
    assert curate(source, tmp_path / "b", TEXT_ONLY)[1:] == looser[1:]
    cut = curate(source, tmp_path / "b", TEXT_ONLY, "sentences.min_sentences=15")  # rebuilds the last piece alone
    assert cut[1:] == tighter[1:] and len(cut.manifest.tables["signals"].files) == 3

    next((tmp_path / "b/cache/signals").glob("*-0-1_*")).unlink()
    assert curate(source, tmp_path / "b", TEXT_ONLY, "quality.min_words=51")[1:] == looser[1:]


def test_rows_do_not_depend_on_files_shards_or_workers(tmp_path, monkeypatch):
    rows = [
        document(f"d{n}", article(n % 70, 8) + f" 덧붙임 {n}" * (n % 3) + " 1" * 400 * (n % 11 == 0))
        for n in range(180)
    ]
    whole = curate(write_jsonl(tmp_path / "one/all.jsonl", rows), tmp_path / "a", TEXT_ONLY)
    for shard in range(9):
        write_jsonl(tmp_path / f"nine/{shard}.jsonl", rows[shard::9])
    monkeypatch.setattr("jori.tasks.engine.shards.ROWS_PER_TASK", 40)
    split = curate(tmp_path / "nine", tmp_path / "b", TEXT_ONLY, "shard_mb=0.02", runner=InProcess(4))

    def content(result):
        places = {"source_file": None, "source_row": None}
        return sorted((row | places for row in result.kept + result.rejected), key=lambda row: row["id"])

    assert content(split) == content(whole)
    assert len(whole.kept) == 70 and {"dedup", "repetition"} <= {row["stage"] for row in whole.rejected}
    assert len(split.manifest.tables["signals"].files) > 18
    assert all(rows[int(r["source_file"][0]) :: 9][r["source_row"] - 1]["id"] == r["id"] for r in split.signals)


def test_tables_open_in_duckdb_and_datasets(tmp_path):
    import datasets
    import duckdb

    result = curate(EXAMPLE, tmp_path)
    for name, table in result.manifest.tables.items():
        files = [str(tmp_path / file) for file in table.files]
        loaded = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path / "hf"))
        assert list(loaded) == getattr(result, name)
        assert duckdb.read_parquet(files).to_arrow_table().to_pylist() == getattr(result, name)
