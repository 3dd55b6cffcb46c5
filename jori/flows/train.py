"""Fine-tune a vision-language model on jori outputs and conversation files."""

from functools import partial

from jori.flows.skeleton import announce, step
from jori.infra.cluster import cluster
from jori.infra.progress import console
from jori.schemas.manifest import Manifest
from jori.schemas.train import TrainSettings
from jori.tasks.training.job import Job
from jori.tasks.training.loop import print_step, run_rank
from jori.tasks.training.mesh import count_ranks, describe_devices
from jori.tasks.training.preparation import begin, reserved_training
from jori.tasks.training.tracking import tracked
from jori.tasks.training.version import commit_training


def train(flow: str, source: str | None, output: str, settings: TrainSettings) -> Manifest:
    """In place of `curate`: a finished training needs no cluster."""
    with reserved_training(source, output, settings) as (run, alive):
        step(begin, run)
        if not run.finished:
            step(train_on_cluster, run.job, alive)
        return announce(run.job.output, step(commit_training, run))


def train_on_cluster(job: Job, alive: str) -> None:
    with cluster(job.settings.workers) as runner:
        from jori.infra.train_launcher import cluster_gpus, run_ranks

        runner.require([alive, *job.places])
        parallel = job.settings.parallel
        ranks = count_ranks(job.settings, gpus := cluster_gpus((parallel.data or 1) * parallel.sequence))
        console.print(describe_devices(ranks, on_gpus=gpus > 0))
        with tracked(job, partial(print_step, job)) as report:
            run_ranks(runner, partial(run_rank, job), ranks, report)
