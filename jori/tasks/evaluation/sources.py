"""From --source and `benchmarks` to the files to read."""

from typing import NamedTuple

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.evaluate import Benchmark, EvaluateSettings
from jori.schemas.manifest import Manifest
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.sources import Source, find_tables
from jori.tasks.evaluation.layouts import FILE_LAYOUTS

# By flow, the usual one first. Every other flow's data gives the loss.
_OUTPUT_LAYOUTS: dict[str, tuple[str, ...]] = {"benchmark": ("pdf",), "multi-image": ("twins", "loss")}
_OUTPUT_LAYOUTS |= dict.fromkeys(("train", "evaluate", "ablation", "pipeline"), ())


class Input(NamedTuple):
    given: Benchmark  # with absolute paths, and for an OUTPUT its layout
    found: Source
    version: str | None = None  # of an OUTPUT


def list_inputs(source: str, output: str, settings: EvaluateSettings) -> list[Input]:
    """--source counts once, even if `benchmarks` has it too."""
    listed = list(settings.benchmarks)
    if storage.absolute(source) not in [storage.absolute(one.source) for one in listed]:
        reading = settings.model_dump(include={"layout", "image_root", "space", "box"})
        listed.insert(0, Benchmark(source=source, **reading))
    return [_input(one, output, settings) for one in listed]


def find_benchmarks(source: str, output: str, settings: EvaluateSettings) -> Source:
    inputs = list_inputs(source, output, settings)
    parts = [
        part._replace(names=(f"{one.found.root}/{part.names[0]}",)) if place else part
        for place, one in enumerate(inputs)
        for part in one.found.parts
    ]
    warnings = tuple(warning for one in inputs for warning in one.found.warnings)
    return Source(storage.absolute(source), inputs[0].found.root, parts, warnings)


def _input(given: Benchmark, output: str, settings: EvaluateSettings) -> Input:
    source = storage.absolute(given.source)
    root = given.image_root and storage.absolute(given.image_root)
    given = given.model_copy(update={"source": source, "image_root": root})
    if manifest := versions.manifest_if_output(source):
        return _output(given, manifest, settings.pages.unreviewed)
    if given.layout and given.layout not in FILE_LAYOUTS:
        raise UserError(f"layout={given.layout} is for the OUTPUT of a jori flow, and {source} is none.")
    return Input(given, find_tables(source, output, settings))


def _output(given: Benchmark, manifest: Manifest, unreviewed: bool) -> Input:
    source, layouts = given.source, _OUTPUT_LAYOUTS.get(manifest.flow, ("loss",))
    if not layouts:
        raise UserError(f"{source} is the output of `{manifest.flow}`, which holds nothing to score a model on.")
    if given.layout and given.layout not in layouts:
        raise UserError(f"{source} is the output of `{manifest.flow}`, so its layout is {' or '.join(layouts)}.")
    table = "items" if unreviewed and manifest.flow == "benchmark" else "kept"
    if not manifest.tables[table].rows:
        advice = " Review its items with `jori review`, or set pages.unreviewed=true." * (
            manifest.flow == "benchmark" and not unreviewed
        )
        raise UserError(f"The table `{table}` of {source} is empty.{advice}")
    parts = []
    for name in manifest.tables[table].files:
        if not (file := storage.stat(f"{source}/{name}")):
            raise UserError(f"{source}/{name} has gone. Run the {manifest.flow} flow again.")
        parts.append(Part("parquet", (name.split("/", 2)[2],), (file,)))  # a name that the next version has too
    given = given.model_copy(update={"layout": given.layout or layouts[0]})
    return Input(given, Source(source, source, parts), manifest.version)
