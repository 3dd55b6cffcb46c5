"""The train flow for machines without Ray and Prefect: torchrun ... -m jori.torchrun --source X --output Y"""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Annotated

import typer

from jori.cli.commands import (
    Assignments,
    Config,
    Keep,
    OnlyManifest,
    OutputOption,
    Reset,
    print_run,
    settings_from_flags,
)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def train(
    output: OutputOption,
    source: Annotated[str | None, typer.Option(help="A jori OUTPUT or conversation files; or set mixture.")] = None,
    config: Config = None,
    assignments: Assignments = None,
    keep: Keep = False,
    reset: Reset = False,
    as_json: OnlyManifest = False,
) -> None:
    """Train on the processes that torchrun starts, as `jori run train` does on Ray."""
    from jori.infra.errors import check_installed

    settings = settings_from_flags("train", source, output, config, assignments, keep, reset)
    check_installed(settings)

    import torch.distributed as dist

    from jori.infra.signals import LocalStopRequests, print_if_possible
    from jori.tasks.training.loop import print_step, run_rank
    from jori.tasks.training.mesh import describe_devices, join_mesh
    from jori.tasks.training.preparation import begin, reserved_training
    from jori.tasks.training.tracking import tracked
    from jori.tasks.training.version import commit_training

    # One rank prepares, so that all train on the same versions. If it fails, torchrun stops the others.
    mesh = join_mesh(settings.parallel, settings.packs_a_step)
    first = mesh.rank == 0
    with ExitStack() as stack:
        shared = [stack.enter_context(reserved_training(source, output, settings))[0] if first else None]
        if shared[0]:
            begin(shared[0])
        dist.broadcast_object_list(shared)
        run = shared[0]
        assert run is not None
        if not run.finished:
            if first:
                print_if_possible(describe_devices(mesh.size, on_gpus=mesh.device.type == "cuda"))
            printing = partial(print_step, run.job)
            try:
                with tracked(run.job, printing) if first else nullcontext(printing) as report:
                    run_rank(run.job, report, LocalStopRequests(announce=first))
            except KeyboardInterrupt:
                if first:
                    print_if_possible("Stopped. The same command goes on from the last checkpoint.")
                raise
        if first:
            print_run(output, commit_training(run), as_json)
    dist.destroy_process_group()
