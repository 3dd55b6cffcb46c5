"""Drops empty screenshots, and the GUI labels that two grounding models do not bear out."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image
from pydantic import BaseModel

from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.exchange import Inbox
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Request
from jori.infra.models.roles import identity, is_named
from jori.infra.models.service import BadReply
from jori.infra.plurals import agreeing, count_of
from jori.schemas.gui import GuiSettings, Profile, Verifier
from jori.schemas.manifest import Manifest, Stage
from jori.schemas.models import EMBEDDED, Role
from jori.tasks.data.coordinates.profiles import GUI_PROMPTS, PROFILES, profile_by_name, profile_prompts
from jori.tasks.data.prompts import fill
from jori.tasks.data.readers.sources import Source, find_tables
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.exclude import exclude_rows, located_uses
from jori.tasks.engine.models import ModelStep, ask_groups, check_servers_for_new_input
from jori.tasks.engine.originals import drop_copies
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import RowGroup, draws, group_rows
from jori.tasks.engine.rules import Rule, funnel
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, measure_source, peek_at_source, with_columns
from jori.tasks.engine.tables import TableSpec, Written, file_slots, join_written
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.gui import decide
from jori.tasks.recipes.gui.checks import check_labels
from jori.tasks.recipes.gui.cross_check import Checked, cross_check
from jori.tasks.recipes.gui.histories import join_histories
from jori.tasks.recipes.gui.predictions import join_predictions
from jori.tasks.recipes.gui.reading import sample_reader
from jori.tasks.recipes.gui.report import gui_report
from jori.tasks.recipes.gui.screens import group_by_screenshot
from jori.tasks.recipes.gui.screenshot import examine
from jori.tasks.recipes.gui.sources import find_datasets
from jori.tasks.recipes.gui.tables import HANGUL, TABLES, Translated, WriteJob, instructions_to_translate, write_group

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report

_ROWS_PER_GROUP = 50_000
_TRANSLATION_TOKENS = 1024
# Where over this share of the samples has one of these reasons, a setting is more likely wrong than the data.
_SUSPICIOUS_SHARE = 0.1
_LIKELY_CAUSES = {
    "missing": "dataset.image_root",
    "off_screen": "dataset.space and dataset.box",
    "unverified": "the verifiers' profiles",
    "too_long": "the context length of the verifiers' servers",
}
_DECIDING_SIGNALS = ("std", "entropy", "target", "unchecked", "first_point", "second_point")


class Translation(BaseModel):
    korean: str


class Gui(Recipe[GuiSettings]):
    name = "gui"
    Settings = GuiSettings
    prompt_folder = GUI_PROMPTS
    revisions = {"signals": 2, "screenshots": 1, "tables": 3}
    excludes_after = "read"

    @property
    def tables(self) -> Mapping[str, TableSpec]:
        schema, traits = TABLES["planning"]
        masked = traits.model_copy(update={"pii_masked": self.settings.pii.enabled})
        return TABLES | {"planning": TableSpec(schema, masked)}

    @property
    def stages(self) -> Mapping[str, str]:
        dedup = ["dedup"] if self.settings.dedup.near_copies else []
        return dict.fromkeys(("read", *dedup, "screenshot", "label", "cross_check", "balance"), "samples")

    @cached_property
    def verifiers(self) -> dict[str, Verifier]:
        """Each is a live model or files of predictions. There are none without the cross-check."""
        models = self.settings.models
        verifiers = {name: getattr(models, name) for name in decide.VERIFIERS if self.settings.cross_check.enabled}
        for name, verifier in verifiers.items():
            if verifier.predictions and verifier.url:
                raise UserError(f"models.{name} has both a url and predictions. Give one of them.")
            if not (verifier.predictions or is_named(models, name) or is_named(models, "default")):
                raise UserError(
                    f"The cross-check has no {name} verifier. Set models.{name}.url (a server, vllm or embedded) and "
                    f"models.{name}.name, or models.{name}.predictions. "
                    "cross_check.enabled=false runs the first stage alone."
                )
        return verifiers

    @property
    def roles(self) -> Sequence[str]:
        live = [name for name, verifier in self.verifiers.items() if not verifier.predictions]
        return [*live, "writer"] if self.settings.translate.share else live

    @cached_property
    def profiles(self) -> dict[str, Profile | None]:
        """By verifier. Only predictions may go without one."""
        return {
            name: verifier.profile or (_profile_by_name(name, self.models[name]) if name in self.models else None)
            for name, verifier in self.verifiers.items()
        }

    @cached_property
    def live_verifiers(self) -> dict[str, str]:
        """Each with a hash of all that its points depend on, besides the screenshot and the instruction."""
        return {
            name: fingerprint(
                identity(self.models[name]),
                self.settings.models.retry_key,
                profile,
                profile_prompts(self.prompts, str(profile)),
            )
            for name, profile in self.profiles.items()
            if name in self.models
        }

    def rules(self) -> list[Rule]:
        distance = self.rule("cross_check.distance", "distance", "type_d")
        return [
            self.rule("screenshot.min_std", "std", "low_std"),
            self.rule("screenshot.min_entropy", "entropy", "low_entropy"),
            distance if self.settings.cross_check.enabled else distance._replace(threshold=None),
        ]

    def find(self, source: str, output: str) -> Source:
        return find_datasets(source, output, self.settings)

    def find_predictions(self, output: str) -> dict[str, Source]:
        paths = {name: verifier.predictions for name, verifier in self.verifiers.items()}
        return {name: find_tables(path, output) for name, path in paths.items() if path}

    def check(self, run: Run[GuiSettings]) -> None:
        _ = self.model_key, self.profiles  # these refuse a missing model or profile, or a wrong prompt file
        self.find_predictions(run.output)
        peek_at_source(run, sample_reader(run), even_unchanged=True)
        check_servers_for_new_input(run, self.models)

    @staticmethod
    def warm_up() -> None:
        file = io.BytesIO()
        Image.new("RGBA", (1, 1)).save(file, "PNG")
        examine(file.getvalue())

    def steps(self, run: Run[GuiSettings]) -> Manifest:
        measured = run.step(self.read_samples, run)
        groups = run.step(group_rows, run, measured, _ROWS_PER_GROUP)
        if run.benchmarks:
            groups = run.step(exclude_rows, run, groups, located_uses)
        if self.settings.dedup.near_copies:
            groups = run.step(drop_copies, run, groups, decide.compared_content)
        predictions = self.find_predictions(run.output)
        joined = run.step(join_predictions, run, self.profiles, predictions, groups)
        partitions = run.step(group_by_screenshot, run, self, groups, measured.fresh, joined)
        files = {name: (source.stamps, self.verifiers[name].name) for name, source in predictions.items()}
        version = self.version_id(run, self.profiles, files, str(sum(partition.digest for partition in partitions)))
        if made := versions.finished(run.output, version):
            return made
        checked = run.step(cross_check, run, self, groups, partitions)
        run.step(check_labels, run, measured, groups, checked.decisions)
        histories = run.step(join_histories, run, groups)
        written = run.step(self.translate_and_write, run, version, groups, checked, histories)
        _check_funnel(run, funnel(self.stages, written.reasons))
        return run.step(self.seal, run, version, written, measured)

    def read_samples(self, run: Run[GuiSettings]) -> Measured:
        return measure_source(run, sample_reader(run))

    def translate_and_write(
        self,
        run: Run[GuiSettings],
        version: str,
        groups: Sequence[RowGroup],
        checked: Checked,
        histories: Sequence[Inbox],
    ) -> Written:
        slots, share = file_slots(run, version, [group.name for group in groups]), self.settings.translate.share
        jobs = [
            WriteJob(group, decisions, joined, checked.first_surplus, slot)
            for group, decisions, joined, slot in zip(groups, checked.decisions, histories, slots, strict=True)
        ]
        if share:
            step = ModelStep[WriteJob, str, Translated, Written](
                "translate",
                "instructions",
                size=lambda job: round(share * sum(shard.rows for shard in job.group.shards)),
                pending=partial(instructions_to_translate, share),
                ask=self.translate,
                finish=partial(write_group, self),
            )
            by_group = ask_groups(run, {"writer": self.models["writer"]}, step, jobs)
        else:
            by_group = run.runner.map("write", partial(write_group, self), jobs)
        written = join_written(run.output, version, by_group, self.tables)
        written.bill.update(checked.bill)
        written.entries += checked.entries
        return written

    async def translate(self, client: Client, instruction: str) -> Translated:
        """A sample whose translation fails stays as it is."""
        request = Request("translation", [fill(self.prompts, "translate", "en", text=instruction)], _TRANSLATION_TOKENS)
        bill: Bill = Counter()
        korean = ""
        with suppress(BadReply):
            korean = nfc((await client.ask_for(bill, "writer", request, Translation)).korean.strip())
        return Translated(instruction, korean if HANGUL.search(korean) else None, bill)

    def drop_dependents(self, tables: dict[str, pa.Table], rejected: pa.Table) -> dict[str, pa.Table]:
        if (planning := tables.get("planning")) is None:
            return tables
        is_gone = pc.is_in(planning["id"], rejected["id"].combine_chunks())
        return tables | {"planning": planning.filter(pc.invert(is_gone))}

    def report(self, run: Run[GuiSettings], manifest: Manifest) -> "Report":
        return gui_report(run, manifest)

    def forecast(self, forecast: Forecast) -> None:
        forecast.allow_only("screenshot", "cross_check", "balance", "translate")
        balance, unknown = self.settings.balance, 0
        decided: Iterable[pa.Table] = map(self._decide_again, forecast.signals("domain", *_DECIDING_SIGNALS))
        first_surplus: Mapping[str, int] = {}
        if balance.enabled:  # no sample's verdict is known until all have been counted
            decided = list(decided)
            first_surplus = decide.first_surplus_draws(balance, [decide.passing_draws(balance, t) for t in decided])
        for samples in decided:
            forecast.add(decide.reject_surplus(samples, first_surplus).select(["id", "stage", "reason"]))
            unknown += pc.sum(samples["lacks_a_point"], min_count=0).as_py()
        if unknown:
            forecast.unknown.append(
                f"{count_of(unknown, 'samples')} would need a point that this version does not hold. "
                "Such samples are counted as passing."
            )

    def _decide_again(self, signals: pa.Table) -> pa.Table:
        settings, decisions = self.settings, []
        columns = signals.select(["stage", "reason", *_DECIDING_SIGNALS]).to_pydict().values()
        for stage, reason, std, entropy, label, unchecked, first, second in zip(*columns, strict=True):
            # Without statistics, the row went before its screenshot was opened, or that could not be read.
            flaw = (
                decide.Decision(stage, reason) if std is None else decide.too_plain(settings.screenshot, std, entropy)
            )
            refusal = reason if stage == "cross_check" else None
            decisions.append(decide.decide_sample(settings, flaw, label, unchecked, first, second, refusal))
        samples = with_columns(
            signals.select(["id", "domain"]),
            stage=pa.array([decision.stage for decision in decisions], pa.string()),
            reason=pa.array([decision.reason for decision in decisions], pa.string()),
            lacks_a_point=pa.array([decision is decide.LACKS_A_POINT for decision in decisions], pa.bool_()),
        )
        if not settings.balance.enabled:
            return samples
        balance_draws = map(decide.balance_draw, draws(signals["id"], settings.seed).tolist())
        return with_columns(samples, balance_draw=pa.array(balance_draws, pa.uint64()))


def _profile_by_name(verifier: str, role: Role) -> Profile:
    if profile := profile_by_name(role.name or "", f"models.{verifier}.profile"):
        return profile
    if role.url == EMBEDDED:  # it resizes images itself, which only this profile's coordinates survive
        return "qwen3-vl"
    choices = ", ".join(PROFILES)
    raise UserError(f"Say how {role.name} points: --set models.{verifier}.profile= one of {choices}.")


def _check_funnel(run: Run[GuiSettings], stages: Sequence[Stage]) -> None:
    for stage in stages:
        for reason, count in stage.reasons.items():
            if reason in _LIKELY_CAUSES and count > _SUSPICIOUS_SHARE * stages[0].entered:
                samples = f"{count_of(count, 'samples')} {agreeing(count, 'was', 'were')}"
                run.warnings.append(f"{samples} rejected as {reason}. Check {_LIKELY_CAUSES[reason]}.")
    if stages[0].rejected == stages[0].entered:
        raise UserError(f"No row of {run.source.given} can be read: {', '.join(stages[0].reasons)}.")
