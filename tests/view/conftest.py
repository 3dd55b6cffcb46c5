from contextlib import ExitStack

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jori.infra import storage, versions
from jori.schemas.manifest import Manifest, Table, Work
from jori.tasks.recipes.benchmark.recipe import ITEMS
from jori.view.review import load_benchmark
from jori.view.server import viewing
from tests.helpers import photo
from tests.viewing import Server, make_outputs


@pytest.fixture
def write_benchmark():
    """Writes a version with an item for each dict of changed columns, and returns their review keys.

    Page N of a document is 100 + N pixels wide, and a page of document "b" is 200 high instead of 150.
    """

    def write(output, changes, pages=range(1, 7), flow="benchmark"):
        rows = []
        for number, changed in enumerate(changes, 1):
            document = changed.get("document", "a")
            images = [f"images/{document}-{page}.png" for page in pages]
            for page, image in zip(pages, images, strict=True):
                storage.write(f"{output}/{image}", photo(100 + page, 200 if document == "b" else 150, "PNG"))
            row = {"id": f"item-{number}", "review_key": f"{number:032x}", "document": document, "type": "comparison"}
            row |= {"question": f"질문 {number}", "answer": f"답 {number}", "evidence_pages": [3, 5]}
            rows.append(row | {"images": images, "image_pages": list(pages)} | changed)
        files = {"versions/v/items/0.parquet": rows[:2], "versions/v/items/1.parquet": rows[2:]}
        for name, part in files.items():
            content = pa.BufferOutputStream()
            pq.write_table(pa.Table.from_pylist(part, ITEMS), content)
            storage.write(f"{output}/{name}", content.getvalue().to_pybytes())
        tables = {"items": Table(rows=len(rows), files=list(files))}
        names = {"flow": flow, "version": "v", "created": "", "source": "", "report": "versions/v/report.html"}
        versions.commit(str(output), Manifest(**names, settings={}, stages=[], tables=tables, work=Work()), None)
        return [row["review_key"] for row in rows]

    return write


@pytest.fixture
def start_review():
    """The application as `jori review` starts it, in this process."""
    with ExitStack() as running:

        def start(output, reviewer=None):
            stack = running.enter_context(ExitStack())
            address = stack.enter_context(viewing(str(output), 0, load_benchmark(str(output)), reviewer))
            return Server(address, stack.close)

        yield start


@pytest.fixture(scope="session")
def outputs(tmp_path_factory):
    """A folder with an output of every recipe, made once for all tests. None of them may change it."""
    folder = tmp_path_factory.mktemp("outputs")
    make_outputs(folder)
    return folder


@pytest.fixture
def browse():
    """Serves an output in this process, and gives a client that has its token."""
    with ExitStack() as running:

        def start(output):
            address = running.enter_context(viewing(str(output)))
            client = running.enter_context(
                httpx.Client(base_url=address.partition("?")[0], follow_redirects=True, timeout=120)
            )
            client.get(address)
            return client

        yield start
