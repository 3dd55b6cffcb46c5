"""`jori run multi-image` as users start it, with real engines."""

import pytest

from jori.cli import exit_status
from tests.helpers import read_result
from tests.multi_image_runs import mixed_rows, write_source
from tests.processes import finish, set_flags, start


@pytest.mark.slow
def test_twins_go_through_the_embedded_verifier_and_export(small_vlm, tmp_path, capsys):
    source, output = write_source(tmp_path / "in", mixed_rows(2)), tmp_path / "out"
    flags = set_flags("share=1", "models.verifier.url=embedded", "models.attempts=1", "verify.max_tokens=60")
    manifest = finish(start(source, output, *flags, flow="multi-image")[0])
    (usage,), result = manifest["usage"], read_result(output)
    assert (usage["model"], usage["calls"]) == (small_vlm, 2) and usage["output_tokens"]
    assert [bool(row["check"] is not None or row["stage"]) for row in result.signals if row["twin"]] == [True, True]
    assert exit_status(["export", str(output), "--format", "llama-factory", "--to", str(tmp_path / "export")]) == 0
    assert f"Exported {len(result.kept)} rows" in capsys.readouterr().out and len(result.kept) >= 2
