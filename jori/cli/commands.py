import sys
from pathlib import Path
from typing import Annotated

import typer

from jori.cli.flows import FLOWS, load

app = typer.Typer(
    help="Turn raw image-text data into verified training data for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

FlowName = Annotated[str, typer.Argument(metavar="FLOW", help=f"One of: {', '.join(FLOWS)}.", show_default=False)]
Config = Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="Settings, as `jori settings` prints them.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="a.b=value", help="Override one setting; may be repeated.")
]


@app.command()
def run(
    flow: FlowName,
    source: Annotated[str, typer.Option(help="A file, folder or quoted glob, local or s3://.")],
    output: Annotated[str, typer.Option(help="A folder, local or s3://.")],
    config: Config = None,
    assignments: Assignments = None,
    json: Annotated[bool, typer.Option("--json", help="Print only this run's manifest.")] = False,
) -> None:
    """Run a flow. Finished work in the output folder is not done again."""
    from jori.infra.settings import load_settings

    chosen = load_settings(load(flow, "settings"), config, assignments or ())

    from jori.cli.launch import launch
    from jori.cli.terminal import print_version
    from jori.infra import storage

    manifest = launch(flow, source, output, chosen)
    for warning in manifest.warnings:
        print(f"jori: warning: {warning}", file=sys.stderr)
    if json:
        print(manifest.model_dump_json(indent=2))
    else:
        print_version(storage.absolute(output), manifest)


@app.command()
def settings(flow: FlowName, config: Config = None, assignments: Assignments = None) -> None:
    """Print every setting with its value and meaning, as YAML that --config accepts."""
    from jori.infra.settings import as_yaml, load_settings

    print(as_yaml(load_settings(load(flow, "settings"), config, assignments or ())))
