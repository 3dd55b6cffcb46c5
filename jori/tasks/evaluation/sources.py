"""From --source and `benchmarks` to the files to read."""

from typing import NamedTuple

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.benchmarks import Benchmark
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import Manifest, TableTraits
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.sources import Source, find_tables
from jori.tasks.evaluation.layouts import FILE_LAYOUTS
from jori.tasks.training.data.plan import trainable_tables


class Input(NamedTuple):
    given: Benchmark  # with absolute paths, and for an OUTPUT its layout
    found: Source
    version: str | None = None  # of an OUTPUT


def list_inputs(source: str, output: str, settings: EvaluateSettings) -> list[Input]:
    """--source counts once, even if `benchmarks` has it too."""
    listed = list(settings.benchmarks)
    if storage.absolute(source) not in [storage.absolute(benchmark.source) for benchmark in listed]:
        reading = settings.model_dump(include={"layout", "image_root", "space", "box"})
        listed.insert(0, Benchmark(source=source, **reading))
    return [find_input(benchmark, output, settings) for benchmark in listed]


def find_benchmarks(source: str, output: str, settings: EvaluateSettings) -> Source:
    inputs = list_inputs(source, output, settings)
    parts = [
        part._replace(names=(f"{storage.unpinned(benchmark.found.root)}/{part.names[0]}",)) if place else part
        for place, benchmark in enumerate(inputs)
        for part in benchmark.found.parts
    ]
    warnings = tuple(warning for benchmark in inputs for warning in benchmark.found.warnings)
    return Source(storage.absolute(source), inputs[0].found.root, parts, warnings)


def find_input(given: Benchmark, output: str, settings: EvaluateSettings) -> Input:
    source = storage.absolute(given.source)
    root = given.image_root and storage.absolute(given.image_root)
    given = given.model_copy(update={"source": source, "image_root": root})
    if manifest := versions.manifest_if_output(source):
        return _output(given, manifest, settings.pages.unreviewed)
    if given.layout and given.layout not in FILE_LAYOUTS:
        raise UserError(f"layout={given.layout} is for the OUTPUT of a jori flow, and {source} is none.")
    return Input(given, find_tables(source, output))


def output_layouts(manifest: Manifest) -> list[str]:
    """The ways in which an OUTPUT can be scored, the usual one first."""
    questions = manifest.traits.get("kept", TableTraits()).evaluation_layout
    return [*filter(None, [questions]), *["loss"] * bool(trainable_tables("sft", manifest.traits))]


def scored_table(manifest: Manifest, layout: str, unreviewed: bool) -> str:
    """A benchmark that people review has all its drafts in `items`, and the accepted ones in `kept`."""
    if layout == "loss":
        return trainable_tables("sft", manifest.traits)[0]
    return "items" if unreviewed and manifest.traits.get("items", TableTraits()).evaluation_layout else "kept"


def _output(given: Benchmark, manifest: Manifest, unreviewed: bool) -> Input:
    source, layouts = given.source, output_layouts(manifest)
    if not layouts:
        raise UserError(f"{source} is the output of `{manifest.flow}`, which holds nothing to score a model on.")
    if given.layout and given.layout not in layouts:
        raise UserError(f"{source} is the output of `{manifest.flow}`, so its layout is {' or '.join(layouts)}.")
    layout = given.layout or layouts[0]
    table = scored_table(manifest, layout, unreviewed)
    if not manifest.tables[table].rows:
        is_unreviewed = table != scored_table(manifest, layout, unreviewed=True)
        advice = " Review its items with `jori review`, or set pages.unreviewed=true." * is_unreviewed
        raise UserError(f"The table `{table}` of {source} is empty.{advice}")
    parts = []
    for name in manifest.tables[table].files:
        if not (file := storage.stat(f"{source}/{name}")):
            raise UserError(f"{source}/{name} has gone. Run the {manifest.flow} flow again.")
        parts.append(Part("parquet", (name.split("/", 2)[2],), (file,)))  # a name that the next version has too
    given = given.model_copy(update={"layout": layout})
    return Input(given, Source(source, source, parts), manifest.version)
