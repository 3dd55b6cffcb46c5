import gzip
import io
import json
import logging
import sys

import pytest
from ruamel.yaml import YAML

from jori.cli import exit_status
from jori.cli.commands import print_run
from jori.cli.terminal import print_table, table
from jori.infra import progress
from jori.infra.escaping import PrintableLogRecord
from tests.helpers import TEXT_ONLY, article, curate, document

CONTROLS = "\x1b\x07\x9b\r\x7f\u202e\u2067"
HOSTILE = "\x1b]0;title\x07\x9b2J\r\x7f\u202e\u2067"


def test_a_pipe_gets_paths_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows, path = table("data", " rows"), "s3://bucket/[red]" + "folder/" * 20
    rows.add_row(path, "1")
    print_table(rows)
    assert f"{path}      1" in capsys.readouterr().out


def crash(arguments, prog_name):
    print_table(rows := table(HOSTILE))
    rows.add_row(HOSTILE)
    print_table(rows)
    print(HOSTILE, "\udc9b")
    raise ValueError(HOSTILE)


def show_a_run(arguments, prog_name):
    print_run(arguments[1], curate(*arguments, TEXT_ONLY).manifest, as_json=False)


def assert_stayed_text(printed):
    assert "]0;title" in printed and not set(printed) & set(CONTROLS)


def test_no_command_passes_control_codes_on(tmp_path, capsys):
    rows = "".join(json.dumps(document(f"{HOSTILE}{seed}", article(seed))) + "\n" for seed in range(9))
    source, output = tmp_path / f"{HOSTILE}.jsonl.gz", tmp_path / HOSTILE
    source.write_bytes(gzip.compress(rows.encode())[:-20])
    assert exit_status([str(source), str(output)], f"{__name__}:show_a_run") == 0
    assert_stayed_text(capsys.readouterr().err)  # the warning that the file is cut short
    for status, *command in (
        (0, "show", output),
        (0, "show", output, f"{HOSTILE}0"),
        (0, "export", output, "--format=jsonl", "--to", output / "export"),
        (2, "export", output, "--format=jsonl", "--to", output),
        (2, "tune", source),
        (2, "gc", source),
        (2, "gc", output, source.name),
    ):
        assert exit_status(list(map(str, command))) == status
        assert_stayed_text("".join(capsys.readouterr()))


def test_tables_and_tracebacks_stay_text(capsys):
    assert exit_status([], f"{__name__}:crash") == 1
    for printed in capsys.readouterr():
        assert_stayed_text(printed)


def test_printed_settings_still_parse_to_the_same_text(capsys):
    assert exit_status(["settings", "interleaved", "--set", f"pii.tokens.phone={HOSTILE}"]) == 0
    assert_stayed_text(printed := capsys.readouterr().out)
    assert YAML().load(printed)["pii"]["tokens"]["phone"] == HOSTILE


@pytest.mark.parametrize("text", [HOSTILE, "[link=x]]0;title[/link]"])
def test_a_progress_bar_draws_but_obeys_no_text(monkeypatch, text):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "console", type(progress.console)(file=io.StringIO(), force_terminal=True, width=200))
    heard = []
    with progress.watched(progress.Watcher(heard.append, lambda bar: None)), progress.progress(text, 1):
        progress.console.print(HOSTILE, highlight=False)
    drawn = progress.console.file.getvalue()
    assert "\x1b[?25l" in drawn and "\x1b]" not in drawn and "\u202e" not in drawn
    assert_stayed_text(heard[-1])


def test_a_logged_traceback_stays_text():
    try:
        raise ValueError(HOSTILE)
    except ValueError:
        record = PrintableLogRecord("run", logging.ERROR, "", 0, "In %s", (HOSTILE,), sys.exc_info())
    assert_stayed_text(logged := logging.Formatter().format(record))
    assert logged.count("]0;title") == 2
