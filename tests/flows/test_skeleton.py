import subprocess
import sys

import pytest

pytestmark = pytest.mark.integration

SCRIPT = """
import os, threading
from jori.infra.prefect_server import configured_prefect

with configured_prefect() as server, server:
    from prefect import flow
    from jori.flows.prefect_flow import _call_as_task as step

    def measure(shard, unpicklable):
        return shard

    @flow
    def twice():
        return [step(measure, shard, threading.Lock()) for shard in ("a", "b")]

    print(twice(), flush=True)
os._exit(0)
"""


def test_a_step_called_with_unpicklable_arguments_gives_each_call_its_own_result():
    # In a process of its own, since Prefect reads its server's address when it is imported.
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert done.stdout == "['a', 'b']\n", done.stderr
