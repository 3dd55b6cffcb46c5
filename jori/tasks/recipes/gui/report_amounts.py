"""Counts screenshots and questions by dataset, task and domain."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jori.infra.runner import Runner
from jori.schemas.manifest import Table
from jori.tasks.engine.lookup import read_columns
from jori.tasks.engine.report.summary import counted, file_groups

_BY = ("dataset", "task", "domain")
_Kind = tuple[Any, ...]  # a value for each of those, then whether it was kept


class Amount(NamedTuple):
    images: int
    questions: int


class Line(NamedTuple):
    names: tuple[str | None, ...]
    read: Amount
    kept: Amount


class Amounts(NamedTuple):
    questions: Counter[_Kind]
    # Hashes of paths, since one screenshot may serve several tasks or datasets, and yet counts once.
    images: dict[_Kind, list[np.ndarray]]

    def by(self, *columns: str) -> list[Line]:
        """The largest first. Without columns, one line for all."""
        kinds = defaultdict(list)
        for kind in self.questions:
            kinds[tuple(kind[_BY.index(column)] for column in columns)].append(kind)
        lines = [
            Line(names, self._amount(own), self._amount([kind for kind in own if kind[-1]]))
            for names, own in kinds.items()
        ]
        return sorted(lines, key=lambda line: (-line.read.questions, str(line.names)))

    def _amount(self, kinds: Sequence[_Kind]) -> Amount:
        hashes = pa.chunked_array([part for kind in kinds for part in self.images[kind]], pa.uint64())
        return Amount(len(pc.unique(hashes)), sum(self.questions[kind] for kind in kinds))


def count_amounts(runner: Runner, output: str, signals: Table) -> Amounts:
    whole = Amounts(Counter(), defaultdict(list))
    for part in runner.map("report counts", _count, file_groups(output, signals)):
        whole.questions.update(part.questions)
        for kind, hashes in part.images.items():
            whole.images[kind] += hashes
    return whole


def _count(files: list[tuple[int, str]]) -> Amounts:
    amounts = Amounts(Counter(), defaultdict(list))
    for _, path in files:
        table = read_columns(path, [*_BY, "stage", "opens_image", "images"])
        table = table.filter(pc.not_equal(table["stage"].fill_null(""), "read"))
        kinds = table.select(_BY).append_column("kept", table["stage"].is_null())
        amounts.questions.update(counted(kinds))
        images = pc.list_flatten(table["images"])
        paths = pc.coalesce(pc.struct_field(images, "location"), pc.struct_field(images, "reference"))
        openers = kinds.append_column("path", paths).filter(table["opens_image"])
        for group in openers.group_by(kinds.column_names, use_threads=False).aggregate([("path", "list")]).to_pylist():
            hashes = np.array([xxhash.xxh3_64_intdigest(one.encode()) for one in group.pop("path_list")], np.uint64)
            amounts.images[tuple(group.values())].append(hashes)
    return amounts
