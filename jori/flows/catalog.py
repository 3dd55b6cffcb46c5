"""The flows by name. Importing this loads none of them, nor Prefect."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from jori.infra.errors import UserError


class Flow(NamedTuple):
    """Each field names an object, which is imported only when it is needed."""

    settings: str
    flow: str
    check_input: str | None = None
    warm_up: str | None = None
    rules: str | None = None
    forecast: str | None = None
    find: str = "jori.tasks.run:find_shards"
    prompts: str | None = None
    check: str = "jori.flows.checks:check_curation"


FLOWS = {
    "interleaved": Flow(
        "jori.schemas.interleaved:InterleavedSettings",
        "jori.flows.interleaved:interleaved",
        "jori.tasks.interleaved.measure:check_input",
        "jori.tasks.interleaved.measure:warm_up",
        "jori.tasks.interleaved.rules:all_rules",
        "jori.tasks.interleaved.tune:forecast",
    ),
    "pdf": Flow(
        "jori.schemas.pdf:PdfSettings",
        "jori.flows.pdf:pdf",
        "jori.tasks.pdf.recipe:check_input",
        "jori.tasks.pdf.staging:warm_up",
        "jori.tasks.pdf.recipe:all_rules",
        "jori.tasks.pdf.tune:forecast",
        "jori.tasks.pdf.sources:find_documents",
        "jori.tasks.pdf.setup:PROMPTS",
    ),
    "benchmark": Flow(
        "jori.schemas.pdf:BenchmarkSettings",
        "jori.flows.benchmark:benchmark",
        "jori.tasks.pdf.version:check_input",
        "jori.tasks.pdf.staging:warm_up",
        "jori.tasks.pdf.version:document_rules",
        "jori.tasks.pdf.tune:forecast",
        "jori.tasks.pdf.sources:find_documents",
        "jori.tasks.pdf.setup:PROMPTS",
    ),
    "gui": Flow(
        "jori.schemas.gui:GuiSettings",
        "jori.flows.gui:gui",
        "jori.tasks.gui.version:check_input",
        "jori.tasks.gui.screenshot:warm_up",
        "jori.tasks.gui.verdicts:all_rules",
        "jori.tasks.gui.tune:forecast",
        "jori.tasks.gui.sources:find_datasets",
        "jori.tasks.gui.setup:PROMPTS",
    ),
    "reasoning": Flow(
        "jori.schemas.reasoning:ReasoningSettings",
        "jori.flows.reasoning:reasoning",
        "jori.tasks.reasoning.version:check_input",
        "jori.tasks.reasoning.version:warm_up",
        "jori.tasks.reasoning.setup:all_rules",
        "jori.tasks.reasoning.tune:forecast",
        "jori.tasks.reasoning.sources:find_photo_files",
        "jori.tasks.reasoning.setup:PROMPTS",
    ),
    "multi-image": Flow(
        "jori.schemas.multi_image:MultiImageSettings",
        "jori.flows.multi_image:multi_image",
        "jori.tasks.multi_image.version:check_input",
        "jori.tasks.multi_image.measure:warm_up",
        "jori.tasks.multi_image.version:all_rules",
        "jori.tasks.multi_image.tune:forecast",
        "jori.tasks.readers.tables:find_tables",
        "jori.tasks.multi_image.setup:PROMPTS",
    ),
    "train": Flow(
        "jori.schemas.train:TrainSettings", "jori.flows.train:train", check="jori.flows.checks:check_training"
    ),
    "evaluate": Flow(
        "jori.schemas.evaluate:EvaluateSettings",
        "jori.flows.evaluate:evaluate",
        "jori.tasks.evaluation.version:check_input",
        "jori.tasks.evaluation.version:warm_up",
        find="jori.tasks.evaluation.sources:find_benchmarks",
        prompts="jori.tasks.evaluation.setup:PROMPTS",
        check="jori.flows.checks:check_evaluation",
    ),
    "ablation": Flow(
        "jori.schemas.ablation:AblationSettings",
        "jori.flows.ablation:ablation",
        check="jori.flows.checks:check_ablation",
    ),
    "pipeline": Flow(
        "jori.schemas.pipeline:PipelineSettings",
        "jori.flows.pipeline:pipeline",
        check="jori.flows.checks:check_pipeline",
    ),
}


def load(flow: str, field: str) -> Any:
    if flow not in FLOWS:
        raise UserError(f"Unknown flow {flow}. The flows are: {', '.join(FLOWS)}.")
    name = getattr(FLOWS[flow], field)
    return name and resolve_name(name)
