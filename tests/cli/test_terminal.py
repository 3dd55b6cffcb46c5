from jori.cli.terminal import print_table, table


def test_a_pipe_gets_paths_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows, path = table("data", " rows"), "s3://bucket/[red]" + "folder/" * 20
    rows.add_row(path, "1")
    print_table(rows)
    assert f"{path}      1" in capsys.readouterr().out
