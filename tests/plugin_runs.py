"""Plugins written for a test, and flows run with them in this process."""

import pickle
import textwrap

from ray import cloudpickle

import jori
from jori.flows.checks import check, prepare
from jori.flows.curation import make_version
from jori.flows.unnamed_settings import resolve_settings
from jori.infra.runner import InProcess
from jori.tasks.engine.run import working
from tests.helpers import EXAMPLE

URL_FILTER, CAPTIONING = (EXAMPLE.parent / "plugins" / name for name in ("url_filter.py", "captioning.py"))


def write_plugin(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"import jori\n{textwrap.dedent(source)}", encoding="utf-8")
    return path


class Pickling(InProcess):
    """Calls and results are copied as they are on a cluster."""

    def map(self, label, function, *arguments):
        return _copied(super().map(label, *_copied((function, *arguments))))

    async def call(self, function, *arguments):
        return _copied(await super().call(*_copied((function, *arguments))))


def _copied(value):
    return pickle.loads(cloudpickle.dumps(value))


def run_here(flow, source, output, *assignments, runner=None, **options):
    settings = resolve_settings(flow, str(source), str(output), None, assignments, **options)
    check(flow, str(source), str(output), settings)
    with working(prepare(flow, str(source), str(output), settings), runner or Pickling(2)) as run:
        return jori.Output(run.output, make_version(run))


def rows(output, table="kept"):
    return output.table(table).to_pylist()


def verdicts(output):
    return {row["id"]: (row["stage"], row["reason"]) for row in rows(output, "rejected")}


def model(server, role="default"):
    return f"models.{role}.url={server.url}", f"models.{role}.name=small"
