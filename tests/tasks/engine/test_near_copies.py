import random

import pyarrow as pa
import pytest
from PIL import Image

from jori.infra.exchange import gather, stash
from jori.infra.runner import InProcess
from jori.tasks.data.images.near_copies import fingerprint_image
from jori.tasks.engine import near_copies
from jori.tasks.engine.near_copies import IMAGES, find_matches, find_near_copies
from tests.pictures import encoded, page, scaled, scene, undecodable_jpeg
from tests.plugin_runs import Pickling


class Images:
    """Files whose hashes are their names."""

    def __init__(self, folder):
        self.folder, self.rows = folder, {}

    def add(self, name, image, format="PNG", **options):
        content = encoded(image, format, **options)
        (self.folder / name).write_bytes(content)
        self.rows[name] = {
            "hash": name,
            "path": str(self.folder / name),
            "fingerprint": fingerprint_image(content).data,
        }

    def inboxes(self, groups):
        tables = [pa.Table.from_pylist([self.rows[name] for name in group], IMAGES) for group in groups]
        return [stash(str(self.folder), table) for table in tables]

    def copies(self, *groups, runner=None):
        found = find_near_copies(runner or InProcess(), str(self.folder), self.inboxes(groups))
        return [pairs(inbox, "original") for inbox in found]

    def matches(self, groups, references, runner=None):
        found = find_matches(runner or InProcess(), str(self.folder), self.inboxes(groups), self.inboxes(references))
        return [pairs(inbox, "match") for inbox in found]


def pairs(inbox, column):
    rows = gather(inbox).to_pylist()
    assert len({row["hash"] for row in rows}) == len(rows)
    return {row["hash"]: row[column] for row in rows}


@pytest.fixture
def images(tmp_path):
    return Images(tmp_path)


@pytest.fixture
def decoded(monkeypatch):
    contents, load = [], near_copies.load_for_comparison
    monkeypatch.setattr(near_copies, "load_for_comparison", lambda content: contents.append(content) or load(content))
    return contents


@pytest.fixture
def tiny_partitions(monkeypatch):
    monkeypatch.setattr(near_copies, "_SAMPLE_STEP", 2)
    monkeypatch.setattr(near_copies, "_FEWEST_PER_PARTITION", 4)


def test_copies_name_the_largest_whatever_the_groups_and_workers(images, tiny_partitions):
    expected = {}
    for name, image in {f"scene{n}": scene(n) for n in range(5)}.items():
        images.add(name, image)
        images.add(f"{name}-half", scaled(image, 0.5), "JPEG", quality=60)
        images.add(f"{name}-webp", scaled(image, 0.8), "WEBP", quality=60)
        expected |= {f"{name}-half": name, f"{name}-webp": name}
    images.add("q1", page(0, "150.9"))
    images.add("q2", page(0, "156.6"))
    images.add("q2-jpeg", scaled(page(0, "156.6"), 0.9), "JPEG")
    expected["q2-jpeg"] = "q2"
    assert images.copies(list(images.rows)) == [expected]
    for seed in range(2):
        names = random.Random(seed).sample(2 * list(images.rows), 2 * len(images.rows))
        groups = [names[:9], [], names[9:20], names[20:]]
        found = images.copies(*groups, runner=Pickling(2 + seed))
        assert found == [{name: expected[name] for name in group if name in expected} for group in groups]


def test_a_chain_of_small_changes_does_not_drift(images):
    for step in range(12):
        images.add(str(step), scene(0, (96, 72)).point(lambda value, step=step: value * 0.8 + 2 * step))
    (found,) = images.copies(list(images.rows))
    assert len(found) >= 4 and not found.keys() & set(found.values())
    assert max(abs(int(copy) - int(original)) for copy, original in found.items()) <= 3


def test_many_copies_of_one_picture_have_one_original_and_few_decodes(images, decoded, tiny_partitions):
    for width in range(100, 160):
        images.add(str(width), scene(0).resize((width, 90)), "JPEG")
    assert images.copies(list(images.rows), runner=InProcess(2)) == [{str(width): "159" for width in range(100, 159)}]
    assert len(decoded) < 4 * len(images.rows)


def test_equal_different_and_blank_images_are_not_decoded(images, decoded):
    for n in range(10):
        images.add(f"scene{n}", scene(n, (64, 48)))
        images.add(f"blank{n}", Image.new("L", (60 + n, 60), 255))
    names = list(images.rows)
    assert images.copies(names, 2 * names) == [{}, {}]
    assert images.matches([names], [["scene1", "blank1"]]) == [{"scene1": "scene1", "blank1": "blank1"}]
    assert not decoded


def test_matches_are_references_also_among_many_copies(images, tiny_partitions):
    copies = [f"copy{n}" for n in range(20)]
    for n, name in enumerate(copies):
        images.add(name, scene(0).resize((200 + n, 150)), "JPEG")
    for name, image in {
        "small": scaled(scene(0), 0.4),
        "q1": page(0),
        "q2": page(0, "156.6"),
        "other": scene(1),
    }.items():
        images.add(name, image)
    images.add("other-jpeg", scene(1), "JPEG")
    groups = [[*copies, "q2"], ["other", "other-jpeg", "q1"]]
    for runner in (InProcess(), Pickling(3)):
        found = images.matches(groups, [["small"], ["q1", "small"]], runner)
        assert found == [dict.fromkeys(copies, "small"), {"q1": "q1"}]


def test_nothing_to_compare(images):
    images.add("a", scene(0))
    images.add("b", scene(0), "JPEG")
    assert images.copies() == [] and images.copies([]) == [{}]
    assert images.matches([["a"]], []) == images.matches([[]], [["a"]]) == [{}]
    images.rows["bare"] = {"hash": "a"}
    assert images.matches([["a"]], [["bare"]]) == [{"a": "a"}]
    (images.folder / "b").write_bytes(undecodable_jpeg())
    assert images.copies(["a", "b"]) == [{}]
    images.rows["b"]["path"] = None
    assert images.copies(["a", "b"]) == [{}]
