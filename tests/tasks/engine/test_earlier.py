"""`dedup.against`."""

import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from jori.flows.unnamed_settings import SettingsDropped
from jori.infra.errors import UserError
from jori.infra.exchange import gather
from jori.infra.runner import InProcess
from jori.infra.versions import read_lineage
from jori.tasks.engine.dedup import find_duplicates, send_to_partitions
from jori.tasks.engine.earlier import signature_column
from tests.helpers import TEXT_ONLY, article, document, write_jsonl
from tests.model_server import ModelServer
from tests.pdf_runs import script, servers, write_pdfs
from tests.pictures import encoded, scaled, scene
from tests.plugin_runs import rows, run_here, verdicts, write_plugin


def crawl(folder, name, texts, *assignments):
    source = write_jsonl(folder / f"{name}.jsonl", [document(id, text) for id, text in texts.items()])
    return run_here("interleaved", source, folder / name, TEXT_ONLY, *assignments)


def duplicates(output):
    return {row["id"]: row["duplicate_of"] for row in rows(output, "rejected") if row["reason"] == "duplicate"}


def with_phones(seed):
    """Masked and unmasked, it is far less alike than the threshold."""
    return re.sub("에서 ", lambda found: f"에서 010-{2000 + found.start()}-{7000 + found.end()} ", article(seed))


def test_a_crawl_drops_what_earlier_ones_kept_though_their_text_is_masked_and_their_sources_are_gone(tmp_path):
    first = crawl(tmp_path, "w1", {"a": article(1), "p": with_phones(2), "short": "짧다."}, "pii.tokens.phone=<전화>")
    assert rows(first)[1]["texts"][0].count("<전화>") == 20
    crawl(tmp_path, "w2", {"b": article(3)})
    for name in ("w1", "w2"):
        (tmp_path / f"{name}.jsonl").unlink()
        shutil.rmtree(tmp_path / name / "cache")

    texts = {"a": article(1), "a2": article(1) + " 끝.", "p2": with_phones(2), "b2": article(3) + " 끝."}
    texts |= {"new": article(4), "new2": article(4)}
    against = f"dedup.against=[{tmp_path}/w1, {tmp_path}/w2]"
    third = crawl(tmp_path, "w3", texts, against)
    earlier = {"a": "w1#a", "a2": "w1#a", "p2": "w1#p", "b2": "w2#b"}
    assert duplicates(third) == {id: f"{tmp_path}/{name}" for id, name in earlier.items()} | {"new2": "new"}
    assert f"{tmp_path}/w2#b" in (tmp_path / "w3" / third.manifest.report).read_text()

    tuned = third.tune({"dedup.threshold": 1})
    assert (tuned.stages, tuned.unknown) == (
        crawl(tmp_path, "w3", texts, against, "dedup.threshold=1").manifest.stages,
        [],
    )
    with pytest.raises(SettingsDropped, match=r"dedup\.against"):
        crawl(tmp_path, "w3", texts, "dedup.threshold=1")

    # The third week's cache has the first two, so the fourth signs only the third.
    fourth = crawl(tmp_path, "w4", texts, f"dedup.against=[{tmp_path}/w1, {tmp_path}/w2, {tmp_path}/w3]")
    signed = [f"cache/earlier/{file.name}" for file in (tmp_path / "w4/cache/earlier").iterdir()]
    assert not rows(fourth) and read_lineage(fourth.path, fourth.manifest.version).entries == signed[:1] == signed


def test_a_new_version_of_an_earlier_output_gives_a_new_version(tmp_path):
    texts, against = {"a": article(1), "b": article(2), "c": article(3)}, f"dedup.against={tmp_path}/old"
    crawl(tmp_path, "old", {"x": article(1)})
    plain = crawl(tmp_path, "new", texts)
    source, tuned = tmp_path / "new.jsonl", plain.tune(assignments=[against])
    assert not (tmp_path / "new/cache/earlier").exists() and "masked" in tuned.unknown[0]
    first = run_here("interleaved", source, plain.path, TEXT_ONLY, against)
    assert tuned.stages == first.manifest.stages and set(duplicates(first)) == {"a"}
    crawl(tmp_path, "old", {"x": article(2)})
    assert set(duplicates(run_here("interleaved", source, plain.path, TEXT_ONLY, against))) == {"b"}


def test_clean_drops_a_row_only_if_an_earlier_one_has_both_its_images_and_its_text(tmp_path):
    def clean(name, captions, *assignments):
        (folder := tmp_path / f"{name}-source").mkdir()
        for id, (image, _) in captions.items():
            (folder / f"{id}.png").write_bytes(encoded(image))
        listed = [{"id": id, "image": f"{id}.png", "caption": text} for id, (_, text) in captions.items()]
        return run_here("clean", write_jsonl(folder / "rows.jsonl", listed), tmp_path / name, *assignments)

    phone = "Call 010-2345-6789 to buy it."
    old = {"big": (scene(1), "A lake."), "small": (scaled(scene(1), 0.6), "A pond."), "gone": (scene(2), phone)}
    clean("old", old, "pii.tokens.phone=<tel>", "caption_prompt=Say.")
    (tmp_path / "old-source/gone.png").unlink()
    shutil.rmtree(tmp_path / "old/cache")
    new = {"lake": (scaled(scene(1), 0.8), "A lake."), "pond": (scaled(scene(1), 1.2), "A pond.")}
    new |= {"phone": (scene(2), phone), "other-text": (scene(1), "A sea."), "other-image": (scene(3), "A lake.")}
    output = clean("new", new, f"dedup.against={tmp_path}/old")
    earlier = {"lake": "big", "pond": "small", "phone": "gone"}
    assert duplicates(output) == {id: f"{tmp_path}/old#{other}" for id, other in earlier.items()}
    assert output.tune().stages == output.manifest.stages and output.tune({"dedup.against": []}).kept == 5

    # Its fingerprints are cached, but its pixels can no longer be compared.
    shutil.rmtree(tmp_path / "old-source")
    third = clean("third", new, f"dedup.against=[{tmp_path}/old, {tmp_path}/new]")
    assert [row["id"] for row in rows(third)] == ["pond"]


def test_pdf_asks_nothing_about_a_document_that_an_earlier_run_kept(tmp_path):
    with ModelServer(script()) as server:
        run_here("pdf", write_pdfs(tmp_path / "in", held=1), tmp_path / "old", *servers(server))
        source, against = write_pdfs(tmp_path / "in", new=1), f"dedup.against={tmp_path}/old"
        output = run_here("pdf", source, tmp_path / "out", *servers(server), against)
    assert verdicts(output) == {"held.pdf": ("dedup", "duplicate")} and len(rows(output, "chunks")) == 1
    assert duplicates(output) == {"held.pdf": f"{tmp_path}/old#held.pdf"}
    assert output.tune().stages == output.manifest.stages
    with pytest.raises(UserError, match="interleaved cannot compare its rows with those of pdf"):
        crawl(tmp_path, "posts", {"a": article(1)}, against)


def test_what_cannot_be_honoured_is_refused(tmp_path):
    texts = {"a": article(1)}
    crawl(tmp_path, "old", texts)
    for name, assignments, message in [
        ("old", [f"dedup.against={tmp_path}/old/"], "own OUTPUT"),
        ("new", [f"dedup.against={tmp_path}"], "not the OUTPUT"),
        ("new", [f"dedup.against={tmp_path}/old", "dedup.threshold=null"], r"needs a dedup\.threshold"),
    ]:
        with pytest.raises(UserError, match=message):
            crawl(tmp_path, name, texts, *assignments)
    plugin = write_plugin(
        tmp_path / "plugin.py",
        """
        from jori.schemas.recipe import DedupSettings

        class Unaware(jori.Recipe):
            name = "unaware"

            class Settings(jori.Recipe.Settings):
                dedup: DedupSettings = DedupSettings()
        """,
    )
    for flow, message in [("unaware", "unaware cannot compare"), ("gui", "Unknown setting"), ("reasoning", "Unknown")]:
        with pytest.raises(UserError, match=message):
            run_here(flow, tmp_path / "old.jsonl", tmp_path / "x", f"plugins={plugin}", f"dedup.against={tmp_path}/old")


@pytest.mark.parametrize("seed", range(3))
def test_earlier_rows_always_win_whatever_the_partitions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    signatures = rng.integers(0, 2**32, (60, 128), np.uint32)[rng.integers(0, 60, 200)]
    signatures[rng.random(signatures.shape) < rng.choice([0, 0.02], (200, 1))] = 7
    table = pa.table(
        {
            "key": np.arange(200, dtype=np.uint64),
            "id": list(map(str, range(200))),
            "content_hash": np.zeros(200, np.uint64),
            "signature_hash": pa.array(map(xxhash.xxh3_128_digest, signatures), pa.binary(16)),
            "signature": signature_column(signatures),
        }
    )

    def found(old_partitions, new_partitions):
        old = [send_to_partitions(str(tmp_path), table[:50], old_partitions)]
        new = [send_to_partitions(str(tmp_path), table[50:], new_partitions)]
        (inbox,) = find_duplicates(InProcess(), str(tmp_path), new, 0.8, np.zeros(1, np.uint64), old)
        return {row["key"]: int(row["duplicate_of"]) for row in gather(inbox).to_pylist()}

    gone, is_alike = found(1, 1), (signatures[:, None] == signatures).mean(axis=2) >= 0.8
    assert gone == found(3, 2) and min(gone) >= 50
    assert all(is_alike[row, other] and other not in gone for row, other in gone.items())
    assert {row for row, other in gone.items() if other < 50} == {r for r in range(50, 200) if is_alike[r, :50].any()}
