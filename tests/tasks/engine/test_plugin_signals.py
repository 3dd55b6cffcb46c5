import json
import os
import shlex
import shutil
import time
from pathlib import Path

import pytest

import jori
from jori.cli import exit_status
from jori.infra import versions
from jori.tasks.engine.garbage import find_garbage
from tests import gui_runs, multi_image_runs, pdf_runs, reasoning_runs
from tests.helpers import EXAMPLE, TEXT_ONLY, article, document, write_jsonl
from tests.model_server import ModelServer
from tests.plugin_runs import URL_FILTER, model, rows, run_here, verdicts, write_plugin

CASINO = '''
@jori.signal(max=0)
def casino_words(sample: jori.Sample) -> float:
    """Mentions of <b>gambling</b>."""
    return sample.text.count("카지노")
'''
LENGTH = "\n@jori.signal\ndef length(sample):\n    return len(sample.text)\n"


@pytest.fixture
def crawl(tmp_path):
    """The document n mentions gambling n - 15 times, and the first three have 16 sentences instead of 20."""
    texts = [article(n, 4 if n < 3 else 5) + " 카지노" * max(n - 15, 0) for n in range(20)]
    for shard in (0, 1):
        write_jsonl(tmp_path / f"in/{shard}.jsonl", [document(str(n), texts[n]) for n in range(shard, 20, 2)])
    return tmp_path / "in"


@pytest.fixture
def run(crawl, tmp_path):
    def with_plugin(source, *assignments, output="out", **options):
        plugins = [f"plugins={write_plugin(tmp_path / 'filters.py', source)}"] if source else []
        return run_here("interleaved", crawl, tmp_path / output, TEXT_ONLY, *plugins, *assignments, **options)

    return with_plugin


def test_the_example_url_filter(tmp_path, capsys):
    assert len(URL_FILTER.read_text().splitlines()) <= 15
    out = run_here("interleaved", EXAMPLE, tmp_path / "out", f"plugins={URL_FILTER}")
    assert verdicts(out)["first-loaf"] == ("signals", "blocked_url") and len(rows(out)) == 7
    assert exit_status(["show", out.path, "first-loaf"]) == 0
    assert "rejected at signals as blocked_url: 1 against the threshold 0" in capsys.readouterr().out
    assert exit_status(["export", out.path, "--format", "jsonl", "--to", str(tmp_path / "export")]) == 0
    exported = "".join(path.read_text() for path in (tmp_path / "export").rglob("*.jsonl"))
    assert "riverside-ride" in exported and "first-loaf" not in exported
    assert out.tune({"signals.blocked_url.max": None}).kept == 8


def test_a_signal_is_stored_like_a_built_in_one(run):
    plain, out = run(None, output="plain"), run(CASINO)
    assert verdicts(out) == dict.fromkeys(["16", "17", "18", "19"], ("signals", "casino_words"))
    assert rows(out) == [row for row in rows(plain) if int(row["id"]) < 16]
    assert {row["id"]: row["casino_words"] for row in rows(out, "signals")} == {
        str(n): max(n - 15, 0) for n in range(20)
    }
    last = rows(out, "rejected")[-1]
    assert (last["id"], last["value"], last["threshold"]) == ("19", 4, 0) and article(19).startswith(
        last["excerpt"][:99]
    )
    assert out.manifest.stages[-1].model_dump() == {
        "name": "signals",
        "unit": "documents",
        "in": 20,
        "rejected": 4,
        "reasons": {"casino_words": 4},
    }
    assert out.manifest.settings["signals"] == {"casino_words": {"min": None, "max": 0}}
    assert out.manifest.tables["kept"].traits == plain.manifest.tables["kept"].traits
    page = Path(out.report).read_text()
    assert 'aria-label="Histogram of casino_words"' in page and "--set signals.casino_words.max=0" in page
    assert "Mentions of &lt;b&gt;gambling" in page and article(16)[:30] in page.partition('id="plugins"')[2]


def test_only_what_changed_is_computed(run):
    def work(*arguments, **options):
        done = run(*arguments, **options).manifest.work
        return done.measured, done.signals

    plain = run(None, "sentences.min_sentences=18")
    assert work(CASINO, keep=True) == (0, {"casino_words": 17})
    assert work(CASINO + LENGTH, keep=True) == (0, {"casino_words": 0, "length": 17})
    edited = f"# a comment\nimport os\nUNUSED = 1\n{LENGTH}" + CASINO.replace("max=0", "max=1").replace("Mentions", "X")
    assert work(edited, keep=True) == (0, {"casino_words": 0, "length": 0})
    assert work(CASINO.replace("카지노", "도박") + LENGTH, keep=True) == (0, {"casino_words": 17, "length": 0})
    assert work(CASINO, reset=True) == (0, {"casino_words": 3})  # the three that a looser threshold lets through
    again = run(None, "sentences.min_sentences=18", reset=True)
    assert (again.manifest.version, again.manifest.work.measured) == (plain.manifest.version, 0)


USES = """
import re
from pathlib import Path
with open(Path(__file__).with_name("words.txt")) as file:
    WORDS = set(file.read().split())
LIMITS = {}
LIMITS["scale"] = 1
class Counter:
    step = 1
COUNTER = Counter()
def count(text):
    return sum(text.count(word) for word in WORDS) * LIMITS["scale"] * COUNTER.step

@jori.signal(revision="a")
def listed(sample):
    return count(sample.text)
"""


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("", "", "카지노 없다"),
        ('"] = 1', '"] = 2', ""),
        ("step = 1", "step = 2", ""),
        ("sum(", "max(", ""),
        ('"a"', "2", ""),
    ],
)
def test_a_change_to_anything_that_a_signal_uses_computes_it_again(run, tmp_path, old, new, words):
    (tmp_path / "words.txt").write_text("카지노")
    run(USES)
    (tmp_path / "words.txt").write_text(words or "카지노")
    assert run(USES.replace(old, new) + "# loaded anew").manifest.work.signals == {"listed": 20}


@pytest.mark.parametrize(
    ("changes", "exact"),
    [
        (["signals.casino_words.max=2"], True),
        (["signals.casino_words.max=null", "signals.casino_words.min=0"], True),
        (["sentences.min_sentences=19", "signals.casino_words.max=1"], True),
        (["sentences.min_sentences=1"], False),
    ],
)
def test_tune_foresees_the_run_without_the_plugins_code(run, tmp_path, capsys, changes, exact):
    out = run(CASINO, "sentences.min_sentences=18")
    (tmp_path / "filters.py").unlink()
    assert exit_status(["tune", out.path, "--json", *(f"--set={change}" for change in changes)]) == 0
    foreseen = json.loads(capsys.readouterr().out)
    flags = [word for word in shlex.split(foreseen["command"])[7:] if word != "--set"]
    assert foreseen["stages"] == [stage.model_dump() for stage in run(CASINO, *flags).manifest.stages]
    assert foreseen["exact"] == exact or "3 rows would now reach" in foreseen["unknown"][0]
    assert exact or not foreseen["exact"]


FORMS = """
made = []

@jori.signal(batch=8)
def batched(samples):
    return [len(samples)] * len(samples)

@jori.signal
class instances:
    def __init__(self):
        made.append(self)
    def __call__(self, sample):
        return len(made)

@jori.signal(min=0)
def odd_values(sample):
    import numpy
    return {"0": None, "1": float("nan"), "2": numpy.float32(0.5), "3": -float("inf")}.get(sample.id, True)
"""


def test_batches_classes_and_odd_values(run):
    out = run(FORMS)
    signals = {row["id"]: row for row in rows(out, "signals")}
    assert {row["batched"] for row in signals.values()} == {8, 2}
    assert {row["instances"] for row in signals.values()} == {1}
    assert [signals[id]["odd_values"] for id in "0124"] == [None, None, 0.5, 1] and list(verdicts(out)) == ["3"]


def test_a_sample_has_its_images_url_and_other_fields(tmp_path):
    plugin = """
    @jori.signal
    def widest(sample):
        assert sample.url.endswith(sample.id) and not sample.messages and sample.images[0].mode == "RGB"
        return max(image.width for image in sample.images)
    """
    out = run_here("interleaved", EXAMPLE, tmp_path / "out", f"plugins={write_plugin(tmp_path / 'p.py', plugin)}")
    widest = {row["id"]: max(info["width"] for info in row["image_info"] if info) for row in rows(out)}
    assert {row["id"]: row["widest"] for row in rows(out, "signals") if row["widest"]} == widest


JUDGED = """
from pydantic import BaseModel

class Rating(BaseModel):
    stars: int

@jori.signal(min=3)
async def stars(sample, models):
    return (await models.ask(f"Rate {sample.id}.", sample.images[:1], schema=Rating)).stars
"""


def test_a_signal_asks_the_judge_and_no_reply_is_paid_for_twice(tmp_path):
    def script(call):
        assert len(call.images) == 1
        return "no idea" if "riverside" in call.text else {"stars": 1 if "first-loaf" in call.text else 5}

    def run(plugin, *assignments):
        plugins = f"plugins={write_plugin(tmp_path / 'judge.py', plugin)}"
        return run_here("interleaved", EXAMPLE, tmp_path / "out", plugins, *assignments)

    with pytest.raises(jori.UserError, match="No model is set for the judge"):
        run(JUDGED)
    with ModelServer(script) as server:
        out = run(JUDGED, *model(server, "judge"))
        assert verdicts(out)["first-loaf"] == ("signals", "stars")
        assert verdicts(out)["riverside-ride"] == ("signals", "off_schema")
        assert [(line.role, line.purpose, line.calls) for line in out.manifest.usage] == [("judge", "stars", 10)]
        assert out.tune({"signals.stars.min": 0}).stages[-1].reasons == {"off_schema": 1}
        doubled = run(JUDGED.replace(".stars\n", ".stars * 3\n"), *model(server, "judge"))
        assert len(rows(doubled)) == 7 and doubled.manifest.work.model_calls == 0 and len(server.calls) == 10


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (
            "@jori.signal\ndef f(sample):\n    return 1 / (int(sample.id) - 7)",
            r"f failed on the record '7': ZeroDivisionError.*filters.py, line 4: return 1 / ",
        ),
        (
            "@jori.signal(batch=4)\ndef f(samples):\n    return [{'7': 1}[s.id] if s.id > '7' else 1 for s in samples]",
            r"record '8': KeyError.*line 4",
        ),
        ("@jori.signal(batch=4)\ndef f(samples):\n    return [1]", "returned 1 values for 4 samples"),
        ("@jori.signal\ndef f(sample):\n    return 'high'", "record '0': TypeError: a signal is str"),
        ("import sys\n@jori.signal\ndef f(sample):\n    sys.exit(3)", "record '0': SystemExit: 3"),
    ],
)
def test_a_failing_signal_fails_the_run_and_names_the_record_and_the_line(run, tmp_path, plugin, message):
    with pytest.raises(jori.RunError, match=message):
        run(plugin)
    assert not versions.read_head(str(tmp_path / "out"))
    assert run(CASINO).manifest.work.measured == 0


def test_a_run_that_failed_goes_on_from_the_values_that_it_had(run, tmp_path):
    plugin = f"""
    import os
    @jori.signal
    def f(sample):
        assert sample.id != "11" or os.path.exists({str(tmp_path / "mended")!r})
    """
    with pytest.raises(jori.RunError, match="'11'"):
        run(plugin)
    (tmp_path / "mended").touch()
    assert run(plugin).manifest.work.signals == {"f": 5}


@pytest.mark.parametrize(
    ("plugin", "assignment", "message"),
    [
        ("def f(:", "workers=1", r"SyntaxError.*filters.py, line 2: def f\(:"),
        ("\nimport not_installed", "workers=1", "ModuleNotFoundError.*line 3: import not_installed"),
        (CASINO, "signals.casino.max=1", "signals.casino names no signal. The plugins define: casino_words"),
        (CASINO, "signals.casino_words.most=1", "signals.casino_words.most"),
        (CASINO, "plugins=nowhere.py", "nowhere.py does not exist"),
        (CASINO, "plugins=nowhere", "no .py file, installed module or entry point"),
        (CASINO.replace("casino_words", "words"), "workers=1", "has the name of a column"),
        (CASINO.replace("casino_words", "language_score"), "workers=1", "has the name of a column"),
        (JUDGED.replace("min=3", "role='writer'"), "workers=1", "asks the role writer"),
        ("class Mine(jori.Recipe):\n    name = 'pdf'", "workers=1", "name of the built-in flow pdf"),
        ("jori.run('interleaved', 'in', output='out')", "workers=1", "calls jori.run as it is loaded"),
    ],
)
def test_a_wrong_plugin_is_refused_before_any_work(run, tmp_path, plugin, assignment, message):
    with pytest.raises(jori.UserError, match=message):
        run(plugin, assignment)
    assert not (tmp_path / "out").exists()


def test_a_plugin_is_neither_dropped_in_silence_nor_stuck(run, tmp_path, monkeypatch):
    first = run(CASINO, "signals.casino_words.max=2")
    with pytest.raises(jori.UserError, match=r"(?s)would drop.*plugins=.*signals.casino_words.max=2"):
        run(None)
    assert run(None, keep=True).manifest.version == first.manifest.version
    assert len(rows(run(LENGTH, keep=True))) == 20  # the bound goes with its signal

    monkeypatch.chdir(tmp_path)
    relative = run(None, "plugins=filters.py")
    monkeypatch.chdir("/")
    assert run(None, keep=True).manifest.version == relative.manifest.version


def test_a_plugin_explains_the_rows_that_it_rejects_but_not_a_cut_source(run, crawl):
    run(None)
    assert len(rows(run(CASINO.replace("max=0", "min=3")))) == 2
    assert len(rows(run(CASINO))) == 16
    assert len(rows(run(CASINO.replace("카지노", "다")))) == 0
    run(CASINO)
    for shard in (0, 1):
        write_jsonl(crawl / f"{shard}.jsonl", [document(shard, article(shard))])
    with pytest.raises(jori.UserError, match="no changed setting explains"):
        run(CASINO + LENGTH)


def test_gc_keeps_what_the_filtered_version_was_made_from(run, tmp_path):
    run(LENGTH)
    out = run(CASINO)
    for path in (tmp_path / "out").rglob("*"):
        os.utime(path, (time.time() - 200_000,) * 2)
    sweep = find_garbage(out.path, delete=True)
    assert [len(item.files) for item in sweep.garbage if item.what == "unused cache"] == [2]
    assert len(list((tmp_path / "out/versions").iterdir())) == 2
    work = run(CASINO, "signals.casino_words.max=1").manifest.work
    assert (work.measured, work.signals) == (0, {"casino_words": 0})


def test_modules_packages_and_entry_points(run, tmp_path, monkeypatch):
    site = tmp_path / "site"
    write_plugin(site / "single_module.py", CASINO)
    write_plugin(site / "team_filters/__init__.py", "from team_filters.signals import length")
    write_plugin(
        site / "team_filters/signals.py", "from team_filters.text import size" + LENGTH.replace("len(", "size(")
    )
    write_plugin(site / "team_filters/text.py", "size = lambda text: len(text)")
    (info := site / "team_filters-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: team-filters\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jori]\nteam = team_filters\n")
    monkeypatch.syspath_prepend(site)

    assert run(None).manifest.stages[-1].name == "pii"  # installing a package changes no run by itself
    assert run(None, "plugins=single_module,team").manifest.work.signals == {"casino_words": 20, "length": 20}
    assert run(None, "signals.length.min=1", reset=True).manifest.work.signals == {"length": 0}
    write_plugin(site / "team_filters/text.py", "size = lambda text: len(text.split())")
    assert run(None, "plugins=team_filters", reset=True).manifest.work.signals == {"length": 20}


EVERY_OTHER = """
import zlib
@jori.signal(max=0)
def every_other(sample):
    assert sample.text and sample.messages[-1]["role"] == "assistant" and sample.images[0].width
    return zlib.crc32(sample.id.encode()) % 2
"""


def _other_flow(flow, folder):
    """Its source, its server's script, and its settings for a server."""
    if flow == "pdf":
        source = pdf_runs.write_pdfs(folder, a=9, b=5, c=1, d=2)
        return source, pdf_runs.script(), lambda server: [*pdf_runs.servers(server), "render.longest_side=400"]
    if flow == "gui":
        samples = [gui_runs.sample(f"s{n}", image=f"{n // 2}.png") for n in range(12)]
        return gui_runs.write_samples(folder, samples), gui_runs.as_told, gui_runs.verifiers
    if flow == "reasoning":
        return reasoning_runs.write_photos(folder, 2), reasoning_runs.script(), reasoning_runs.servers
    source = multi_image_runs.write_source(folder, multi_image_runs.mixed_rows(20))
    return source, multi_image_runs.script(), lambda server: [*multi_image_runs.verifier(server), "share=0.5"]


@pytest.mark.parametrize("flow", ["pdf", "gui", "reasoning", "multi-image"])
def test_every_flow_takes_signals(tmp_path, flow):
    source, script, settings = _other_flow(flow, tmp_path / "in")
    plugin = write_plugin(tmp_path / "p.py", EVERY_OTHER)
    with ModelServer(
        script, models=("small", "large", "UI-Venus-Ground-7B", "GTA1-7B", *reasoning_runs.MODELS)
    ) as server:
        arguments = flow, source, tmp_path / "out", *settings(server)
        runner = reasoning_runs.WithScriptedLocalModels()
        plain, out = run_here(*arguments, runner=runner), run_here(*arguments, f"plugins={plugin}", runner=runner)
    gone = {id for id, (stage, _) in verdicts(out).items() if stage == "signals"} & set(plain.table()["id"].to_pylist())
    kept = [row["id"] for row in rows(out)]
    assert gone and kept and kept == [row["id"] for row in rows(plain) if row["id"] not in gone]
    assert (out.manifest.work.measured, out.manifest.work.model_calls) == (
        0,
        0,
    ) and out.manifest.usage == plain.manifest.usage
    assert [row["id"] for row in rows(out, "rejected")] == [row["id"] for row in rows(out, "signals") if row["stage"]]
    assert {name: table.rows for name, table in out.manifest.tables.items()} == {
        name: len(out.table(name)) for name in plain.manifest.tables
    }
    assert not gone & {row.get("counterpart") for row in rows(out)}
    assert (
        out.record(min(gone))["signals"]["every_other"] == 1
        and "Histogram of every_other" in Path(out.report).read_text()
    )
    shutil.rmtree(source if source.is_dir() else source.parent)
    assert out.tune().stages == out.manifest.stages and out.tune({"signals.every_other.max": 1}).kept == len(
        rows(plain)
    )


def test_tune_keeps_out_a_row_that_a_signal_rejected_under_its_own_name(run):
    out = run(
        "@jori.signal(max=1)\ndef spam(s):\n    if s.id == '3':\n        raise jori.Reject('spam', 7)\n    return 0"
    )
    assert out.tune({"signals.spam.max": 2}).stages == out.manifest.stages
    assert [(row["id"], row["detail"]) for row in rows(out, "rejected")] == [("3", "spam: 7")]


def test_a_signal_that_changes_its_sample_changes_no_other_signal(run):
    plugin = "@jori.signal\ndef {}(sample):\n    sample.messages.append(1)\n    return len(sample.messages)\n"
    assert {(row["a"], row["b"]) for row in rows(run(plugin.format("a") + plugin.format("b")), "signals")} == {(1, 1)}
