"""Starts the engines around a training run, once all that can be refused has been."""

from contextlib import nullcontext

from jori.cli.flows import load
from jori.infra.cluster import cluster, is_private
from jori.infra.prefect_server import configured_prefect
from jori.infra.progress import console
from jori.schemas.manifest import Manifest
from jori.schemas.train import TrainSettings
from jori.tasks.training.installed import check_installed


def launch(flow: str, source: str | None, output: str, settings: TrainSettings) -> Manifest:
    check_installed(settings, "ray", "pandas")  # Ray Train imports pandas

    import torch

    from jori.tasks.training.mesh import count_ranks
    from jori.tasks.training.preparation import prepare_training

    # Another cluster's GPUs are known only once it is joined.
    if is_private() or settings.parallel.data:
        count_ranks(settings, torch.cuda.device_count() if is_private() else 0)
    run = prepare_training(source, output, settings)
    try:
        with configured_prefect() as prefect, nullcontext() if run.finished else cluster(settings.workers), prefect:
            return load(flow, "flow")(source, run.job.output, settings)
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from the last checkpoint.")
        raise
