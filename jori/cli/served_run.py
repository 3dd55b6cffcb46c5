"""One run of a deployment, in the process that `jori serve` starts for it."""

from uuid import UUID

from jori.cli import main
from jori.flows.serving.parameters import in_form_words, named_settings
from jori.flows.unnamed_settings import settings_for_run
from jori.infra.errors import RunError, UserError, describe
from jori.infra.run_process import take_job


def app(arguments: list[str], prog_name: str) -> None:
    job = take_job(int(arguments[0]))

    from jori.flows.launch import launch

    try:
        given = named_settings(job["flow"], job["in_file"], job["deployed"], job["parameters"], job["scheduled"])
        settings = settings_for_run(job["flow"], job["source"], job["output"], given, unattended=job["scheduled"])
        launch(job["flow"], job["source"], job["output"], settings, UUID(job["id"]))
    except (UserError, RunError, OSError) as error:
        print(in_form_words(describe(error)))  # the run's message, if it failed before Prefect was reached
        raise


if __name__ == "__main__":
    main("jori.cli.served_run:app")
