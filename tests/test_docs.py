"""Every command in the manual is run here, run by another test, or marked there as needing a GPU or Docker."""

import importlib
import json
import re
import shlex
import shutil
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

import duckdb
import pytest
import typer
from ruamel.yaml import YAML

from docs.make_settings import settings_page
from jori.cli import api_job, commands, exit_status, torchrun
from jori.flows.catalog import FLOWS, load
from jori.flows.unnamed_settings import settings_for_run
from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.settings import load_settings, overridden, undotted
from jori.schemas.base import merged
from jori.schemas.serve import ServeConfig
from tests import subflows
from tests.manual import FENCE, HOSTS, PAGES, ROOT, SCRIPTS, blocks, blocks_of, write_inputs
from tests.model_server import ModelServer
from tests.reasoning_runs import WithScriptedLocalModels
from tests.tasks.training.test_exactness import _on_loopback  # noqa: F401

# Commands that need processes of their own, by how they start, and the test that runs each.
_ON_NODES = "cli/test_existing_cluster.py::test_a_run_outlasts_a_killed_node_an_outage_503s_and_gc"
_BY_PARAM = "cli/test_serve.py::test_param_sets_a_value_back_to_its_default_and_the_report_comes_from_s3"
_INSTALLED = "cli/test_run.py::test_an_installed_copy_ignores_the_users_modules_stays_on_loopback_and_leaves_nothing"
ELSEWHERE = {
    "pip install .": _INSTALLED,
    "jori serve ": "cli/test_serve.py::test_a_schedule_redoes_only_what_is_new",
    "jori review ": "view/test_review.py::test_a_review_from_start_to_ctrl_c",
    "jori view ": "view/test_pages.py::test_the_command_serves_until_ctrl_c_and_only_with_its_token",
    "prefect deployment run ": _BY_PARAM,
    "torchrun ": "cli/test_train.py::test_killed_twice_on_ray_it_gives_the_losses_of_an_unbroken_run",
    "make docker/.env": "test_docker.py::test_every_secret_is_required_and_made_at_random_once",
    "python -m jori.infra.node ": _ON_NODES,
    "export RAY_AUTH_TOKEN=": _ON_NODES,
    "RAY_ADDRESS=head:6379 jori run interleaved ": _ON_NODES,
}

_PDF = "jori run pdf --source pdfs --config models.yaml --output out/pdf"
_POSTS = "jori run interleaved --source crawl --output out"
# The runs that a page takes for done.
BEFORE = {
    "docs/dpo-and-grpo.md": [
        "jori run gui --source aguvis --output out/gui --set cross_check.enabled=false",
        "jori run reasoning --source photos --output out/reasoning --set models.default.url=http://gpu1:8000/v1 "
        "--set models.default.name=any --set models.solver.name=Qwen/Qwen2.5-VL-7B-Instruct "
        "--set models.thinker.name=Qwen/Qwen3-32B",
    ],
    "docs/export.md": [_POSTS],
    "docs/train.md": [_PDF],
}

_TRAIN = {"steps": 1, "packs_a_step": 1, "max_length": 2048, "parallel.sequence": 1, "held_out.packs": 1}
_EVALUATE = {"max_tokens": 2, "pages.longest_side": 256}
_PAGES = {"render.longest_side": 400}
SMALL = {
    "pdf": _PAGES,
    "benchmark": _PAGES,
    "train": _TRAIN | {"grpo": {"problems": 1, "samples": 2, "max_tokens": 2}},
    "evaluate": _EVALUATE,
    "ablation": {"train": _TRAIN, "evaluate": _EVALUATE, "seeds": [0]},
    "pipeline": {"train": _TRAIN, "evaluate": _EVALUATE},
}


def other_test(words):
    return next((test for start, test in ELSEWHERE.items() if " ".join(words).startswith(start)), None)


def way_of(block, words):
    if other_test(words) or words[0] == "pytest":
        return "elsewhere"
    if words[:2] == ["python", "-m"] and words[2].startswith("benchmarks."):
        return "timing"
    return "marked" if block.is_marked else "here" if words[0] == "jori" else None


def every_command():
    return [(page, way_of(one, words), words) for page in PAGES for one in blocks_of(page) for words in one.commands]


def check_jori_flags(words):
    if "jori.torchrun" in words:
        command, flags = typer.main.get_command(torchrun.app), words[words.index("jori.torchrun") + 1 :]
    else:
        _, name, *flags = dropwhile("jori".__ne__, words)
        command = typer.main.get_command(commands.app).commands[name]
    given = command.make_context("jori", flags).params
    load_settings(load(given.get("flow", "train"), "settings"), None, given.get("assignments") or ())


def test_a_command_that_nothing_runs_is_noticed():
    plain, marked = blocks("# A\n\n```\nfrob -x\n```\n\n## B\n\nThis needs\na GPU:\n\n```sh\nfrob \\\n -x # y\n```\n")
    assert plain.commands == marked.commands == [["frob", "-x"]]
    assert [way_of(one, ["frob", "-x"]) for one in (plain, marked)] == [None, "marked"]


def test_every_command_is_run_or_marked():
    assert [(page, shlex.join(words)) for page, way, words in every_command() if not way] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_commands_that_are_not_run_here_have_their_test_and_sound_flags():
    for _, way, words in every_command():
        if test := other_test(words):
            file, name = test.split("::")
            assert f"def {name}(" in (source := (ROOT / "tests" / file).read_text()), test
        if way == "timing":
            importlib.import_module(words[2])
        elif words[0] == "pytest":
            assert re.search(rf"def test_\w*{words[words.index('-k') + 1]}", (ROOT / words[1]).read_text()), words
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), words
        elif words[0] == "prefect":
            assert all(word in source for word in words if word.startswith("--")), words
            overridden(load(words[3].split("/")[0], "settings"), {}, [json.loads(words[-1].removeprefix("settings="))])
        elif words[:3] == ["python", "-m", "jori.infra.node"]:
            importlib.import_module("ray.scripts.scripts").start.make_context("node", words[3:])
        elif way != "here" and re.search(r"(^| )jori(\.torchrun| [a-z]+)( |$)", " ".join(words)):
            check_jori_flags(words)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("manual"))


@pytest.fixture
def server(inputs, tmp_path, monkeypatch):
    """Stands for every host. `jori run` goes without its engines and takes few steps, in a copy of the inputs."""
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "work"))
    monkeypatch.setenv("VERIFIER_KEY", "made-up")

    def launch(flow, source, output, settings):
        server.script = SCRIPTS.get(flow) or (
            lambda call: {"stars": 4} if call.schema else "A photo of a desk with a lamp."
        )
        with monkeypatch.context() as patch:
            if flow == "reasoning":
                patch.setattr(subflows, "InProcess", WithScriptedLocalModels)
            return subflows.run_here(patch, [], flow, source, output, settings)

    def small_settings(flow, source, output, given):
        return settings_for_run(
            flow, source, output, merged(given, undotted(load(flow, "settings"), SMALL.get(flow, {})))
        )

    monkeypatch.setattr("jori.flows.launch.launch", launch)
    monkeypatch.setattr("jori.flows.unnamed_settings.settings_for_run", small_settings)
    monkeypatch.setattr("jori.api._in_own_process", lambda task, **arguments: api_job.TASKS[task](**arguments))
    names = {name for page in PAGES for name in re.findall(r"name(?:=|: )([\w./-]+)", (ROOT / page).read_text())}
    with ModelServer(None, [*names, "any"]) as server:
        yield server


@pytest.mark.integration
@pytest.mark.parametrize(
    "page", ["docs/python.md", *dict.fromkeys(page for page, way, _ in every_command() if way == "here")]
)
def test_a_page_works_from_top_to_bottom(page, server, capsys):
    def local(text):
        return HOSTS.sub(server.url, text).replace("s3://bucket", "bucket")

    def run(words):
        words, file = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
        status, printed = exit_status(list(map(local, words[1:]))), capsys.readouterr()
        assert status == 0, f"{shlex.join(words)}\n{printed.err}"
        if file:
            Path(file).write_text(printed.out)

    namespace = {}
    Path("models.yaml").write_text(local(Path("models.yaml").read_text()))
    for block in blocks_of(page):
        if named := re.match(r"# (\S+\.(?:yaml|py))\n", block.text):
            Path(named[1]).write_text(local(block.text))
    for line in BEFORE.get(page, ()):
        run(shlex.split(line))
    for block in blocks_of(page):
        for words in block.commands:
            if way_of(block, words) == "here":
                run(words)
        if block.language == "python" and not block.text.startswith("# "):
            exec(block.text, namespace)
        if block.language == "sql":
            assert duckdb.sql(
                block.text.replace("VERSION", versions.current(str(Path("out").resolve())).version)
            ).fetchall()


def is_valid(given):
    if "deployments" in given:
        return bool(ServeConfig.model_validate(given))
    for flow in FLOWS:
        with suppress(UserError):
            return bool(overridden(load(flow, "settings"), {}, [given]))
    return False


def test_every_yaml_block_holds_valid_settings():
    found = [block.text for page in PAGES for block in blocks_of(page) if block.language == "yaml"]
    assert [text for text in found if not is_valid(YAML(typ="safe").load(text))] == []


def test_the_settings_page_is_that_of_the_schemas():
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), "Run `make settings`."


def anchors(file):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", file.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    broken = []
    for page in [*PAGES, "CHANGELOG.md"]:
        for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', FENCE.sub("", (ROOT / page).read_text())):
            name, _, anchor = link.partition("#")
            file = (ROOT / page).parent / name if name else ROOT / page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append((page, link))
    assert broken == []
    assert [page for page in PAGES[2:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []
