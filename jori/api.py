"""The Python API: run a flow, and open what it wrote."""

import html
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jori.flows.catalog import FLOWS, installed_recipes, load
from jori.infra import storage, versions
from jori.infra.errors import RunError, UserError
from jori.infra.plurals import count_of
from jori.schemas.manifest import Manifest, Stage

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.dataset
    from PIL.Image import Image

    from jori.tasks.engine.recipe import Recipe
    from jori.tasks.engine.rules import Rule
    from jori.tasks.export.write import Exported

Location = str | os.PathLike[str]


def run(
    flow: str,
    source: Location | None = None,
    *,
    output: Location,
    settings: Mapping[str, Any] | None = None,
    config: Location | None = None,
    keep: bool = False,
    reset: bool = False,
) -> "Output":
    """Runs a flow as `jori run` does, and returns its version. Finished work in `output` is not done again.

    `settings` may be nested, or have dotted keys, and overrides the YAML file `config`. `keep` takes the settings that
    are not named from the current version, and `reset` takes their defaults. Prefect and Ray run in a process of their
    own, so this works inside an event loop, and leaves nothing running. Raises `UserError` for wrong settings or
    input, `RunError` or `OSError` if the run fails, and `KeyboardInterrupt` once an interrupted run has stopped.
    """
    if sys._getframe(1).f_globals.get("__name__", "").startswith("jori_plugin_"):
        raise UserError('A plugin calls jori.run as it is loaded. Put that call under `if __name__ == "__main__":`.')
    named = {"source": source, "output": output, "settings": _as_mapping(settings), "config": config}
    manifest = _in_own_process("run", flow=flow, keep=keep, reset=reset, **named)
    return Output(storage.absolute(os.fspath(output)), Manifest.model_validate(manifest))


def open(output: Location) -> "Output":
    """Opens the current version of a folder, local or remote. It starts nothing, and runs no plugin."""
    path = storage.absolute(os.fspath(output))
    return Output(path, versions.current(path))


@dataclass(frozen=True, repr=False)
class Output:
    """One version of a flow's output. It stays that version, even if a later run replaces it."""

    path: str
    manifest: Manifest

    @property
    def report(self) -> str:
        """The path of its report.html."""
        return f"{self.path}/{self.manifest.report}"

    def files(self, table: str = "kept") -> list[str]:
        """The paths of a table's Parquet files."""
        if table not in self.manifest.tables:
            raise UserError(f"{self.path} has no table {table}. It has: {', '.join(self.manifest.tables) or 'none'}.")
        return [f"{self.path}/{name}" for name in self.manifest.tables[table].files]

    def table(self, name: str = "kept", columns: Sequence[str] | None = None) -> "pa.Table":
        """Reads a whole table into memory. For a large one, use `dataset`."""
        import pyarrow as pa

        from jori.tasks.engine.lookup import read_columns

        columns = [columns] if isinstance(columns, str) else columns
        parts = storage.overlapped(self.path, lambda path: read_columns(path, columns), self.files(name))
        if lacking := [column for column in columns or () if column not in parts[0].column_names]:
            raise UserError(f"The table {name} has no column {lacking[0]}.")
        return pa.concat_tables(parts)

    def dataset(self, name: str = "kept") -> "pyarrow.dataset.Dataset":
        """A table as a lazy dataset, which filters and streams batches without holding it in memory."""
        import pyarrow.dataset
        import pyarrow.fs

        if not storage.is_remote(self.path):
            return pyarrow.dataset.dataset(self.files(name), format="parquet")
        if not self.path.startswith("s3://"):
            format = pyarrow.dataset.ParquetFileFormat()
            files = storage.overlapped(self.path, storage.stat, self.files(name))
            if None in files:
                raise UserError(f"{self.files(name)[files.index(None)]} has gone. Open the output again.")
            fragments = [format.make_fragment(storage.open_file(file)) for file in files if file]
            return pyarrow.dataset.FileSystemDataset(fragments, fragments[0].physical_schema, format)
        from jori.infra.storage.s3 import arrow_filesystem

        paths = [path.removeprefix("s3://") for path in self.files(name)]
        return pyarrow.dataset.dataset(paths, format="parquet", filesystem=arrow_filesystem())

    def image(self, location: str) -> "Image":
        """Opens one of a row's `images`, upright and in RGB."""
        from jori.tasks.data.images.load import load_image

        return load_image(storage.read(storage.resolve(self.path, location)))

    def record(self, id: str) -> dict[str, Any]:
        """What `jori show OUTPUT ID --json` prints: the record's row of `signals`, and its other columns."""
        from jori.tasks.engine.lookup import find_record

        self.refuse_unless_curated("records to show")
        return dict(zip(("signals", "record"), find_record(self.path, self.manifest, id), strict=True))

    @property
    def rules(self) -> list["Rule"]:
        """The thresholds that decided its rows, in order."""
        from jori.tasks.engine.rules import stored_rules

        if self.manifest.rules is None and (recipe := load(self.manifest.flow, "recipe")):
            return recipe(recipe.Settings.model_validate(self.manifest.settings)).rules()
        return stored_rules(self.manifest)

    def tune(
        self, settings: Mapping[str, Any] | None = None, config: Location | None = None, assignments: Sequence[str] = ()
    ) -> "Tuning":
        """What other thresholds would keep, from stored signals. It writes nothing.

        `assignments` are further settings in the form that `--set` takes.
        """
        from jori.flows.unnamed_settings import command_for
        from jori.tasks.engine.tune import tune

        self.refuse_unless_curated("thresholds to tune")
        recipe = recipe_of(self.manifest, _as_mapping(settings), Path(config) if config else None, assignments)
        stages, unknown = tune(recipe, self.path, self.manifest)
        return Tuning(stages, self.manifest.stages, unknown, command_for(self.path, self.manifest, recipe.settings))

    def export(
        self,
        format: str,
        to: Location,
        table: str = "kept",
        coordinates: str | None = None,
        max_pixels: int | None = None,
        public: bool = False,
    ) -> "Exported":
        """As `jori export`: copies a table, with its images and a dataset card, into a folder that stands alone."""
        from jori.tasks.export.write import Exported

        self.refuse_unless_curated("data to export")
        if (current := versions.current(self.path).version) != self.manifest.version:
            raise UserError(f"The current version of {self.path} is {current}, not this one. Open it again.")
        options = {"table": table, "coordinates": coordinates, "max_pixels": max_pixels, "public": public}
        return Exported(*_in_own_process("export", output=self.path, format=format, to=to, **options))

    def refuse_unless_curated(self, wanted: str) -> None:
        path, manifest = self.path, self.manifest
        if manifest.parts:
            raise UserError(
                f"{path} holds a run of {manifest.flow}, and no {wanted}. `jori show {path}` lists the outputs in it."
            )
        if manifest.evaluation:
            raise UserError(
                f"{path} holds an evaluation, and no {wanted}. Its tables `scores` and `replies` are Parquet files "
                f"under {path}/versions/{manifest.version}."
            )
        if manifest.training:
            raise UserError(
                f"{path} holds a trained model, and no {wanted}. The model is the folder "
                f"{path}/{manifest.training.model}, which stands alone."
            )

    def __repr__(self) -> str:
        tables = ", ".join(f"{name} {table.rows:,}" for name, table in self.manifest.tables.items())
        return f"<jori.Output {self.path}: {self.manifest.flow}, version {self.manifest.version}; {tables}>"

    def _repr_html_(self) -> str:
        """A notebook shows the funnel."""
        notes = [*self.manifest.warnings, f"Report: {self.report}"]
        return _funnel_html(repr(self)[1:-1], self.manifest.stages, notes)


@dataclass(frozen=True, repr=False)
class Tuning:
    """The funnel under other thresholds."""

    stages: list[Stage]
    stages_now: list[Stage]
    unknown: list[str]
    """A sentence per thing that only a run can tell."""
    command: str
    """The shell command that applies the thresholds."""

    @property
    def kept(self) -> int:
        return self.stages[-1].entered - self.stages[-1].rejected

    @property
    def kept_now(self) -> int:
        return self.stages_now[-1].entered - self.stages_now[-1].rejected

    @property
    def exact(self) -> bool:
        return not self.unknown

    def __repr__(self) -> str:
        return f"<jori.Tuning: would keep {'up to about ' * (not self.exact)}{self.kept:,}; now {self.kept_now:,}>"

    def _repr_html_(self) -> str:
        return _funnel_html(repr(self)[1:-1], self.stages, [*self.unknown, self.command])


def recipe_of(
    manifest: Manifest, settings: Mapping[str, Any], file: Path | None = None, assignments: Sequence[str] = ()
) -> "Recipe":
    """A version's recipe, with these changes to its settings. It loads no plugin but those that they name."""
    from jori.flows.unnamed_settings import load_named_plugins
    from jori.infra.settings import given_settings, overridden
    from jori.tasks.engine.tune import stored_recipe

    flow = manifest.flow
    has_code = load_named_plugins(file, assignments, settings) or flow in FLOWS
    recipe = load(flow, "recipe") if has_code or flow in installed_recipes() else stored_recipe(manifest)
    layers = [given_settings(recipe.Settings, file, assignments), settings]
    return recipe(overridden(recipe.Settings, manifest.settings, layers))


def _funnel_html(title: str, stages: Sequence[Stage], notes: Sequence[str]) -> str:
    rows = ["<tr><th>stage</th><th>in</th><th>rejected</th><th></th><th>reasons</th></tr>"]
    for stage in stages:
        whole = next(first.entered for first in stages if first.unit == stage.unit)
        bar = f'<meter value="{stage.entered - stage.rejected}" max="{max(whole, 1)}"></meter>'
        reasons = html.escape(", ".join(f"{reason} {count:,}" for reason, count in stage.reasons.items()))
        cells = html.escape(stage.name), html.escape(count_of(stage.entered, stage.unit)), f"{stage.rejected:,}", bar
        rows.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in (*cells, reasons))}</tr>")
    paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    return f"<p><b>{html.escape(title)}</b></p><table>{''.join(rows)}</table>{paragraphs}"


def _in_own_process(task: str, **arguments: Any) -> Any:
    """Prefect and Ray take over signals, environment variables and the event loop, so they stay out of the caller's."""
    from jori.infra.run_process import RunProcess

    job = {"task": task, "arguments": json.loads(json.dumps(arguments, default=_as_setting)), "path": sys.path}
    process = RunProcess("jori.cli.api_job", job)
    try:
        process.wait()
    finally:
        status, printed = process.finish()
    *lines, last = printed.split("\n")
    if status == 130:
        raise KeyboardInterrupt
    if status or not last.startswith("{"):
        raise RunError(f"The process of jori.{task} ended with status {status}. Its messages went to stderr.")
    if any(lines):  # a plugin's
        print("\n".join(lines))
    outcome = json.loads(last)
    if "error" in outcome:
        raise {"UserError": UserError, "OSError": OSError}.get(outcome["error"], RunError)(outcome["message"])
    return outcome["result"]


def _as_mapping(settings: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if settings is not None and not isinstance(settings, Mapping):
        raise UserError(f'`settings` is a dict, such as {{"workers": 4}}, not {type(settings).__name__}.')
    return settings or {}


def _as_setting(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    advice = " Save a plugin to a file, and give its path." * callable(value)
    raise UserError(f"A setting cannot be {value!r}: it takes what YAML can hold.{advice}")
