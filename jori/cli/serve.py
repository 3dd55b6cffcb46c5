import os
import shlex
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jori.infra.errors import UserError

_PORT = partial(typer.Option, metavar="N", min=0, max=65_535)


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
    from jori.infra.web_server import listen, serving_reports, url_of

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
