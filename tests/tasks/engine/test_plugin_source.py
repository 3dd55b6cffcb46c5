"""Which edits to a plugin change the key of its cached values, and what a worker makes of its file."""

import sys
import uuid

import pytest

from jori.tasks.engine import plugins
from tests.plugin_runs import write_plugin

SIGNAL = "\n@jori.signal\ndef score(sample):\n    return "
RECIPE = "\nclass Mine(jori.Recipe):\n    name = 'mine'\n    {}\n    def process(self, sample):\n        return {}\n"
UNRELATED = """
import functools, logging
@functools.cache
def other():
    logging.info("EDIT")
other()
class Other(jori.Recipe):
    name = "other"
    class Settings(jori.Settings):
        def prompt(self): return EDIT
    def process(self, sample): return EDIT
"""
# EDIT stands for a number that changes. So does the one in data.txt, and the one in deep.py, which helper.py leads to.
EDITS = {
    "registry": f"ALL = []\ndef add(f):\n    ALL.append(f)\n@add\ndef one(): return EDIT{SIGNAL}ALL[0]()",
    "dispatch": "import functools\n@functools.singledispatch\ndef f(x): pass\n"
    f"@f.register\ndef _(x: str): return EDIT{SIGNAL}f('')",
    "global": f"F = None\ndef load():\n    global F\n    F = lambda: EDIT\nload(){SIGNAL}F()",
    "subclass": f"class A: pass\nclass B(A):\n    def f(): return EDIT{SIGNAL}A.__subclasses__()[0].f()",
    "made_in_a_loop": "for name in ['score']:\n    globals()[name] = jori.signal(lambda sample: EDIT)",
    "partial": "import functools\nscore = jori.signal(functools.partial(max, EDIT))",
    "own_module": f"from helper import f{SIGNAL}f()",
    "import_inside": "@jori.signal\ndef score(sample):\n    import helper\n    return helper.f()",
    "class_attribute": "@jori.signal\nclass score:\n    WORDS = open('data.txt').read()",
    "default": f"def f(words=open('data.txt').read()): pass{SIGNAL}f()",
    "object": f"class A:\n    def __init__(self): self.words = open('data.txt').read()\nIT = A(){SIGNAL}IT.words",
    "counter": f"import collections\nWORDS = collections.Counter(open('data.txt').read()){SIGNAL}WORDS",
    "array": f"import numpy\nWEIGHTS = numpy.loadtxt('data.txt'){SIGNAL}WEIGHTS",
    "recipe_attribute": RECIPE.format("PROMPT = open('data.txt').read()", "self.PROMPT"),
    "recipe_getattr": RECIPE.format("def on_a(self): return EDIT", "getattr(self, 'on_' + sample.id)()"),
    "method_of_settings": RECIPE.format(
        "class Settings(jori.Settings):\n        def prompt(self): return EDIT", "self.settings.prompt()"
    ),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "recipes", {})
    (tmp_path / "helper.py").write_text("from middle import f")
    (tmp_path / "middle.py").write_text("import os, deep as d\nf = d.f")

    def load(source, number=1):
        (tmp_path / "data.txt").write_text(str(number))
        (tmp_path / "deep.py").write_text(f"def f(): return {number}")
        source = f"{source}\n# {uuid.uuid4()}".replace("EDIT", str(number))
        return plugins.load_plugins([str(write_plugin(tmp_path / "plugin.py", source))])[0]

    yield load
    for name in ("helper", "middle", "deep"):
        sys.modules.pop(name, None)


def key_of(module):
    if hasattr(module, "Mine"):
        return module.Mine(module.Mine.Settings()).revisions["samples"]
    return plugins.Signal("score", module.score, module).source


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_what_a_step_uses_changes_its_key(load, name):
    first, again, edited = (key_of(load(EDITS[name], number)) for number in (1, 1, 2))
    assert first == again != edited


@pytest.mark.parametrize("name", ["registry", "dispatch", "global", "object", "recipe_getattr", "method_of_settings"])
def test_an_edit_to_something_else_does_not(load, name):
    assert key_of(load(EDITS[name] + UNRELATED.replace("EDIT", "8"))) == key_of(load(EDITS[name]))


def test_a_cache_that_a_step_fills_leaves_its_key_alone(load):
    module = load(f"SEEN = {{}}{SIGNAL}SEEN.setdefault(sample, 1)")
    before = key_of(module)
    module.score("a")
    assert key_of(module) == before


def test_a_worker_builds_its_objects_from_the_drivers_data(load, tmp_path, monkeypatch):
    monkeypatch.setenv("SCALE", "3")
    source = f"""
import collections, glob, os
SCALE = int(os.environ["SCALE"])
WORDS = []
def add(path):
    WORDS.append(open(path).read())
for path in glob.glob("*.txt"):
    add(path)
COUNTS = collections.Counter(WORDS){SIGNAL}COUNTS["1"] * SCALE"""
    file = load(source).__jori_plugin__
    (tmp_path / "data.txt").unlink()
    monkeypatch.delenv("SCALE")
    assert plugins._execute(file).score(None) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(sample): return 1", "defines no signal and no recipe"),
        ("@jori.signal(0)\ndef score(sample): pass", "takes its bounds by name.*line 2"),
        ("@jori.signal(min='3')\ndef score(sample): pass", "min and max are numbers"),
        ("@jori.signal(batch=-1)\ndef score(sample): pass", "batch is a number of samples"),
        (RECIPE.format("roles = ('writer')", 1), r"must be a list, such as \['writer'\]"),
        (RECIPE.format("class Settings(jori.Settings):\n        tags: set[str] = {'a'}", 1), "tags .* is a set"),
        ("jori.Result('A caption.')", "a list of turns, not str"),
        ("jori.Result(metadata=None)", "metadata of a jori.Result are a dict"),
        ("jori.Reject(None)", "reason of a jori.Reject is a short name"),
        ("import sys\nsys.path.pop(0)\nimport helper", "cannot import the files beside it"),
    ],
)
def test_a_mistake_is_named(load, source, message):
    with pytest.raises(plugins.UserError, match=message):
        load(source)
