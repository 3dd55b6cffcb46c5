"""Which engines a run starts."""

import shutil
import subprocess
import sys

from jori.flows.checks import check
from jori.flows.unnamed_settings import resolve_settings
from tests.helpers import EXAMPLE
from tests.plugin_runs import URL_FILTER, run_here

RERUN = """
import sys
from jori.cli import exit_status
print(exit_status(["run", "interleaved", "--source", sys.argv[1], "--output", sys.argv[2], "--json"]))
print([name for name in ("prefect", "ray") if name in sys.modules])
"""


def checked(source, output, *assignments):
    arguments = "interleaved", str(source), str(output)
    return check(*arguments, resolve_settings(*arguments, None, assignments))


def test_a_rerun_with_nothing_new_starts_no_engine_but_notices_a_changed_image(tmp_path):
    source, output = shutil.copytree(EXAMPLE, tmp_path / "in"), tmp_path / "out"
    first = run_here("interleaved", source, output)

    def rerun():
        done = subprocess.run(
            [sys.executable, "-c", RERUN, source, output], capture_output=True, text=True, timeout=120
        )
        assert done.stdout.endswith("0\n[]\n"), done.stderr
        return done.stdout

    assert first.manifest.version in rerun()
    next(source.rglob("*.jpg")).write_bytes(b"no image")
    assert first.manifest.version not in rerun()


def test_new_files_settings_and_plugins_get_the_engines(tmp_path):
    source, output = shutil.copytree(EXAMPLE, tmp_path / "in"), tmp_path / "out"
    assert checked(source, output)[-2:] == (False, True)
    assert checked(source, output, "workers=2")[-2:] == (False, False)
    run_here("interleaved", source, output)
    assert checked(source, output).is_unchanged
    assert not checked(source, output, "language.min_score=0.5").is_unchanged
    assert checked(source, output, f"plugins={URL_FILTER}")[-2:] == (False, False)
    (source / "more.jsonl").write_text('{"text": "more"}\n' * 20_000)
    assert checked(source, output)[-2:] == (False, False)
