"""The commands. Each imports what it needs when it runs, so that help and mistakes are answered at once."""

import os
import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jori
from jori.flows.catalog import FLOWS, load
from jori.infra.errors import UserError
from jori.infra.escaping import printable
from jori.infra.plurals import count_of

if TYPE_CHECKING:
    from jori.schemas.manifest import Manifest

app = typer.Typer(
    help="Turn raw image-text data into verified training data for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

FlowName = Annotated[
    str, typer.Argument(metavar="FLOW", help=f"One of: {', '.join(FLOWS)}; or a plugin's recipe.", show_default=False)
]
Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's output folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OnlyManifest = Annotated[bool, typer.Option("--json", help="Print only this run's manifest.")]
OutputOption = Annotated[str, typer.Option(help="A folder: local, s3://, gs:// or az://.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="Settings, as `jori settings` prints them.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="a.b=value", help="Override one setting; may be repeated.")
]
Keep = Annotated[bool, typer.Option("--keep", help="Take the settings that are not named from the current version.")]
Reset = Annotated[bool, typer.Option("--reset", help="Take the defaults for them, even where that version did not.")]


def settings_from_flags(
    flow: str,
    source: str | None,
    output: str,
    config: Path | None,
    assignments: list[str] | None,
    keep: bool,
    reset: bool,
) -> Any:
    from jori.flows.unnamed_settings import resolve_settings

    return resolve_settings(flow, source, output, config, assignments or (), keep=keep, reset=reset)


@app.command()
def run(
    flow: FlowName,
    output: OutputOption,
    source: Annotated[
        str | None,
        typer.Option(help="A file, folder or quoted glob, local or remote. Flows that list their data need none."),
    ] = None,
    config: Config = None,
    assignments: Assignments = None,
    keep: Keep = False,
    reset: Reset = False,
    as_json: OnlyManifest = False,
) -> None:
    """Run a flow. Finished work in the output folder is not done again."""
    chosen = settings_from_flags(flow, source, output, config, assignments, keep, reset)

    from jori.flows.launch import launch

    print_run(output, launch(flow, source, output, chosen), as_json)


@app.command()
def demo(
    output: OutputOption = "jori-demo",
    assignments: Assignments = None,
    keep: Keep = False,
    reset: Reset = False,
    as_json: OnlyManifest = False,
    then_view: Annotated[
        bool | None,
        typer.Option("--view/--no-view", help="Serve the viewer at the end. This is the default in a terminal."),
    ] = None,
) -> None:
    """Clean the examples, train a small model on a CPU, and compare its scores before and after.

    To also run the recipes that need a capable model, set models.default.url and models.default.name.
    """
    from jori.cli.demo import EXAMPLES, demo_settings, print_demo
    from jori.cli.terminal import print_warnings
    from jori.flows.launch import launch

    manifest = launch("pipeline", str(EXAMPLES), output, demo_settings(output, assignments or (), keep, reset))
    if as_json:
        return print_run(output, manifest, as_json)
    print_warnings(manifest.warnings)
    print_demo(output, manifest)
    if sys.stdout.isatty() if then_view is None else then_view:
        return view(output, port=0)
    print(printable(f"To browse every record, run: jori view {shlex.quote(output)}"))


def print_run(output: str, manifest: "Manifest", as_json: bool) -> None:
    from jori.cli.results import print_version
    from jori.cli.terminal import print_json, print_warnings
    from jori.infra import storage

    print_warnings(manifest.warnings)
    if as_json:
        print_json(manifest.model_dump())
    else:
        print_version(storage.absolute(output), manifest)


@app.command()
def settings(flow: FlowName, config: Config = None, assignments: Assignments = None) -> None:
    """Print every setting with its value and meaning, as YAML that --config accepts."""
    from jori.flows.unnamed_settings import load_named_plugins
    from jori.infra.settings import as_yaml, load_settings

    load_named_plugins(config, assignments or (), {})
    chosen = load_settings(load(flow, "settings"), config, assignments or ())
    if hasattr(chosen, "signals"):
        from jori.tasks.engine.plugins import with_default_bounds

        chosen = with_default_bounds(chosen)
    print(as_yaml(chosen))


@app.command()
def prompts(
    flow: FlowName,
    folder: Annotated[Path, typer.Argument(help="A local folder.", show_default=False)],
    assignments: Assignments = None,
) -> None:
    """Copy a flow's prompts into a folder, to edit and then name with --set prompts=FOLDER."""
    from jori.flows.unnamed_settings import load_named_plugins
    from jori.tasks.data.prompts import copy_prompts

    load_named_plugins(None, assignments or (), {})
    print(f"Wrote {copy_prompts(load(flow, 'prompt_folder'), folder)} prompts to {folder}")


@app.command()
def show(
    output: Output,
    record: Annotated[str | None, typer.Argument(metavar="[ID]", help="A record's id.", show_default=False)] = None,
    as_json: AsJson = False,
) -> None:
    """Print the funnel; or one record, its signals and why it was kept or rejected."""
    from jori.cli.results import print_replies, print_version
    from jori.cli.terminal import print_json

    opened = jori.open(output)
    output, manifest = opened.path, opened.manifest
    if record is None:
        return print_json(manifest.model_dump()) if as_json else print_version(output, manifest)
    if manifest.flow == "evaluate":
        from jori.tasks.evaluation.version import find_replies

        return (print_json if as_json else print_replies)(find_replies(output, manifest, record))

    from jori.cli.records import print_record

    found = opened.record(record)
    return print_json(found) if as_json else print_record(found["signals"], found["record"], opened.rules)


@app.command()
def tune(output: Output, config: Config = None, assignments: Assignments = None, as_json: AsJson = False) -> None:
    """Print what other thresholds would keep, from stored signals. Writes nothing."""
    from jori.cli.results import print_forecast
    from jori.cli.terminal import print_json

    tuning = jori.open(output).tune(config=config, assignments=assignments or ())
    if as_json:
        counts = {name: getattr(tuning, name) for name in ("kept", "kept_now", "exact", "unknown")}
        print_json(counts | {"stages": [stage.model_dump() for stage in tuning.stages], "command": tuning.command})
    else:
        print_forecast(tuning.stages_now, tuning.stages, tuning.unknown)
        print(f"\nTo apply these settings:\n{printable(tuning.command)}")


@app.command()
def export(
    output: Output,
    format: Annotated[str, typer.Option(help="jsonl, webdataset, huggingface, llama-factory, ms-swift, trl or verl.")],
    to: Annotated[
        str,
        typer.Option(
            metavar="DIR", help="A new folder or an earlier export: local, in a bucket, or hf://datasets/OWNER/NAME."
        ),
    ],
    table: Annotated[str, typer.Option(help="The table to export.")] = "kept",
    coordinates: Annotated[
        str | None, typer.Option(help="How to write the gui flow's places: qwen3-vl, qwen2.5-vl or 0-1.")
    ] = None,
    max_pixels: Annotated[
        int | None, typer.Option(help="For qwen2.5-vl: the largest area of an image, 2116800 unless given.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="For hf://: let everybody see the dataset.")] = False,
) -> None:
    """Copy the current version, with its images and a dataset card, into a folder that stands alone."""
    from jori.cli.terminal import print_warnings
    from jori.flows import launch
    from jori.infra import storage

    opened, to = jori.open(output), storage.normal(to)
    opened.refuse_unless_curated("data to export")
    options = {"table": table, "coordinates": coordinates, "max_pixels": max_pixels, "public": public}
    exported = launch.export(opened.path, format, to, **options)
    print_warnings(exported.warnings)
    print(f"Exported {count_of(exported.rows, 'rows')} and {count_of(exported.images, 'image references')} to {to}")


@app.command()
def gc(
    output: Output,
    delete: Annotated[bool, typer.Option("--delete", help="Remove what is listed.")] = False,
    replies: Annotated[bool, typer.Option("--replies", help="Also the model replies, which were paid for.")] = False,
) -> None:
    """List, or remove, old versions and unused cache."""
    from jori.cli.results import print_sweep
    from jori.infra import storage
    from jori.tasks.engine.garbage import find_garbage

    sweep = find_garbage(storage.absolute(output), replies, delete)
    print_sweep(sweep, delete)


_LOOPBACK_PORT = typer.Option(metavar="N", min=0, max=65_535, help="On 127.0.0.1; 0 takes a free one.")


@app.command()
def view(output: Output, port: Annotated[int, _LOOPBACK_PORT] = 8764) -> None:
    """Serve a local page to search and read every record, try thresholds and compare versions."""
    from jori.view.server import serve_output

    serve_output(jori.open(output).path, port)


@app.command()
def review(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A benchmark's output folder.", show_default=False)],
    reviewer: Annotated[str | None, typer.Option(metavar="NAME", help="Who reviews; otherwise the page asks.")] = None,
    port: Annotated[int, _LOOPBACK_PORT] = 8765,
) -> None:
    """Serve a local page on which people accept or reject a benchmark's items."""
    from jori.infra import storage
    from jori.view.server import serve_reviews

    serve_reviews(storage.absolute(output), port, reviewer)


_PORT = partial(typer.Option, metavar="N", min=0, max=65_535)


@app.command()
def serve(
    config: Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="Named deployments and schedules.")] = None,
    port: Annotated[int, _PORT(help="Of the UI, unless PREFECT_API_URL is set; 0 takes a free one.")] = 4200,
    report_port: Annotated[int, _PORT(help="Of the reports; 0 takes a free one.")] = 4201,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where both listen.")] = "127.0.0.1",
    report_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The address by which browsers reach the reports' port.")
    ] = None,
) -> None:
    """Serve the Prefect UI with every flow deployed, and run the file's schedules."""
    from jori.flows.serving.config import plan_deployments, read_serve_config
    from jori.infra.prefect_server import served_prefect
    from jori.infra.run_process import RunProcess
    from jori.infra.web_server import listen, url_of
    from jori.view.reports import serving_reports

    if report_url and (not report_url.startswith(("http://", "https://")) or set(report_url) & set("@?# ()")):
        raise UserError("--report-url must look like http://host:4201, with no password or query.")
    chosen = read_serve_config(config)
    with served_prefect(host, port) as (prefect, login), listen(host, report_port, "--report-port") as listener:
        plan = plan_deployments(chosen, config.parent if config else Path())  # loads Prefect, so not earlier
        with prefect, suppress(KeyboardInterrupt):
            from jori.flows.serving.deployments import connected, deploy, output_of
            from jori.flows.serving.dispatcher import Dispatcher

            password = os.environ.get("PREFECT_API_AUTH_STRING")
            with connected() as client, serving_reports(listener, output_of, password):
                deployed = deploy(client, plan, report_url or url_of(listener))
                _greet(len(deployed), login)
                Dispatcher(client, deployed, chosen.runs_at_once, partial(RunProcess, "jori.cli.served_run")).serve()


def _greet(deployments: int, login: Path | None) -> None:
    api = os.environ["PREFECT_API_URL"]
    print(f"Serving {deployments} deployments at {api.rstrip('/').removesuffix('/api')} (Ctrl-C stops)")
    if login:
        print(f"Log in with the line in {login}. For `prefect` and `jori run`:")
        print(f'  export PREFECT_API_URL={api} PREFECT_API_AUTH_STRING="$(cat {shlex.quote(str(login))})"')
    sys.stdout.flush()
