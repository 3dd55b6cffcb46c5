"""The flows that run other flows, in this process and without engines."""

from inspect import getmodule

from jori.flows.catalog import load
from jori.flows.checks import check, prepare
from jori.infra.runner import InProcess
from jori.infra.signals import LocalStopRequests
from jori.tasks.engine.run import working
from jori.tasks.training.loop import train
from jori.tasks.training.preparation import begin, prepare_training
from jori.tasks.training.version import commit_training


def run_here(monkeypatch, trained, flow, source, output, settings):
    """Adds to `trained` the name of each run that does train."""

    def subflow(name, flow, source, output, settings):
        source = check(flow, source, output, settings).source
        if flow == "train":
            begin(run := prepare_training(source, output, settings))
            if not run.finished:
                trained.append(name)
                train(run.job, lambda row: None, LocalStopRequests(announce=False))
            return name, output, commit_training(run)
        module = getmodule(load(flow, "make_version"))
        if hasattr(module, "subflow"):
            monkeypatch.setattr(module, "subflow", subflow)
        prepared = prepare(flow, source, output, settings)
        with working(prepared, InProcess()) as run:
            return name, output, module.make_version(run)

    return subflow("", flow, source and str(source), str(output), settings)[2]
