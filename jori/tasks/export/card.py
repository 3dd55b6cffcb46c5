"""The dataset card. It travels with the data, so it names no place on the machine that made it."""

import io
import json
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from ruamel.yaml import YAML

from jori.infra.plurals import count_of
from jori.schemas.manifest import Manifest
from jori.tasks.data.coordinates.conventions import CONVENTIONS, Convention
from jori.tasks.export.folder import DATA, REWARD_MODULE
from jori.tasks.export.formats import TRAINERS, Layout
from jori.tasks.export.privacy import public_settings
from jori.tasks.export.table import Table

_MASKED = (
    "Personal data is masked, also in ids, URLs and carried fields: identity, phone, card and account numbers, and "
    "e-mail, IP and street addresses. Masking goes by patterns and can miss some. Names of people are not masked."
)
_PARTLY_MASKED = (
    "Masking was turned off for these kinds of personal data, which may occur anywhere: {kinds}. Other identity, "
    "phone, card and account numbers and addresses are masked by patterns, which can miss some. Names of people are "
    "not masked."
)
_NOT_MASKED = "Personal data is not masked."
_ONLY_EXCERPTS = "Only the column `excerpt` is searched for personal data. In the other columns it is not masked."
_REJECTED_DOCUMENTS = (
    "A document was rejected whole if a number of one of these kinds was found in it: {kinds}. The search goes by "
    "patterns and can miss some. Anything else stays, such as names, phone numbers and addresses."
)
_IMAGES = "Images carry no EXIF or other metadata. Their pixels are not masked."
_TEST_SET = "This is a test set, from a benchmark made with jori. Do not train on it."
_BENCHMARK_TABLES = {
    "kept": "Two reviewers accepted each of these items, and none rejected it.",
    "items": "These are all drafted items, also those that reviewers rejected or have not seen. The table `kept` has "
    "the accepted ones.",
}
_AUDIT_TABLES = {
    "rejected": "The records that jori rejected, each with its reason. They are not training data.",
    "signals": "What jori measured and decided for each record, kept or rejected. This is not training data.",
}
_HOLDS = {
    "dpo": "Prompts, each with a chosen and a rejected reply, curated with jori. They are for DPO, after SFT.",
    "grpo": "Prompts without replies, each with its right letter, curated with jori. They are for GRPO, not for SFT.",
}
_REWARD = (
    f" `{REWARD_MODULE}.py` needs only Python. It gives 1 to a reply that picks the right option, and 0 to any other."
)
_BEFORE_TRAINING = {
    ("ms-swift", "grpo"): "Register its `accuracy` as REWARD in a file for `--external_plugins`.",
    ("verl", "sft"): "Add the settings for your GPUs.",
    ("verl", "grpo"): "Add the settings for your GPUs, and problems of your own to validate on.",
}


def dataset_card(
    table: Table,
    format: str,
    layout: Layout,
    convention: Convention | None,
    digest: str,
    rows: int,
    images: int,
    left_out: Mapping[str, int],
) -> str:
    manifest = table.manifest
    funnel = ["| Stage | Unit | In | Rejected | Reasons |", "|---|---|--:|--:|---|"]
    for stage in manifest.stages:
        reasons = ", ".join(f"{_text(reason)} {count:,}" for reason, count in stage.reasons.items())
        funnel.append(
            f"| {_text(stage.name)} | {_text(stage.unit)} | {stage.entered:,} | {stage.rejected:,} | {reasons} |"
        )
    facts = {
        "Version": manifest.version,
        "Created": manifest.created,
        "Format": format,
        **({"Coordinates": _described(convention)} if convention else {}),
        "Rows": f"{rows:,}",
        "Image references": f"{images:,}",
        **{f"Left out, {what}": f"{count:,}" for what, count in left_out.items()},
    }
    # No line of JSON starts with a backtick, so no setting can close the fence around it.
    settings = json.dumps(public_settings(manifest.settings), indent=2, ensure_ascii=False)
    paths = " Paths of images are relative to it." if images and layout.container.images_beside else ""
    reward = _REWARD if f"{REWARD_MODULE}.py" in layout.extra_files else ""
    advice = _BEFORE_TRAINING.get((format, table.method), "")
    sections = [
        f"---\n{_front_matter(layout, table.split, digest)}---",
        f"# {_text(manifest.flow)}: {_text(table.name)}{' (trial)' if manifest.is_trial else ''}",
        _contents(table),
        "\n".join(f"- {name}: {_text(value)}" for name, value in facts.items()),
        "## How to train" if format in TRAINERS else "## How to load",
        f"Run this in the dataset's folder.{paths}{reward} {advice}".rstrip(),
        f"```\n{layout.usage}\n```",
        "## Personal data",
        f"{_personal_data(table)} {_IMAGES}" if images else _personal_data(table),
        "## Funnel",
        "\n".join(funnel),
        "## Settings",
        f"```json\n{settings}\n```",
    ]
    return "\n\n".join(sections) + "\n"


def trial_notice(manifest: Manifest) -> str:
    limit = manifest.settings["limit"]
    return f"This is a trial: the run was limited to {count_of(limit, 'records')} of its source."


def _contents(table: Table) -> str:
    sentences = [trial_notice(table.manifest)] if table.manifest.is_trial else []
    if table.split == "test":
        about = _BENCHMARK_TABLES if "accepted_by" in table.schema.names else _AUDIT_TABLES
        sentences += [_TEST_SET, about.get(table.name, "")]
    elif table.kind == "rows":
        sentences.append(_AUDIT_TABLES.get(table.name, "Facts about what jori curated. This is not training data."))
    else:
        sentences.append(_HOLDS.get(table.method, f"{table.kind.capitalize()} curated with jori."))
    return " ".join(sentences).rstrip()


def _personal_data(table: Table) -> str:
    manifest = table.manifest
    if table.traits.pii_masked:
        tokens = manifest.settings.get("pii", {}).get("tokens", {})
        left = ", ".join(kind for kind, token in tokens.items() if token is None)
        return _PARTLY_MASKED.format(kinds=_text(left)) if left else _MASKED
    masking = _ONLY_EXCERPTS if "excerpt" in table.schema.names else _NOT_MASKED
    if kinds := manifest.settings.get("pii", {}).get("reject"):
        return f"{masking} {_REJECTED_DOCUMENTS.format(kinds=_text(', '.join(kinds)))}"
    return masking


def _described(convention: Convention) -> str:
    sentence = f"{convention.name}. Messages give places as {CONVENTIONS[convention.name]}, x first, from the top left."
    if convention.counts_pixels:
        sentence += (
            f" The images are resized already, to at most {convention.max_pixels} pixels. "
            "A trainer with a lower max_pixels would shift the places."
        )
    return sentence


def _text(value: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(value.split()))


def _front_matter(layout: Layout, split: str, digest: str) -> str:
    files = [{"split": split, "path": f"{DATA}/*.{layout.container.extension}"}]
    # `datasets` keys its cache on this and not on the files, so without the digest it would load an earlier export.
    config = {"config_name": "default", "description": f"digest {digest}", "data_files": files}
    matter: dict[str, Any] = {"tags": ["jori"], "configs": [config]}
    if layout.container.extension == "jsonl":
        # Otherwise `datasets` guesses from the first rows, and fails on a column that is empty in those.
        matter["dataset_info"] = {"features": _features(layout.schema)}
    sink = io.StringIO()
    YAML().dump(matter, sink)
    return sink.getvalue()


def _features(fields: pa.Schema | pa.StructType) -> list[dict[str, Any]]:
    return [{"name": field.name, **_feature(field.type)} for field in fields]


def _feature(kind: pa.DataType) -> dict[str, Any]:
    """A column's type once it is JSON, as `datasets` spells it."""
    if pa.types.is_struct(kind):
        return {"struct": _features(kind)}
    if pa.types.is_dictionary(kind):
        return _feature(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = _feature(kind.value_type)
        return {"list": inner.get("dtype") or inner.get("struct") or inner}
    if pa.types.is_floating(kind):
        return {"dtype": "float64"}
    return {"dtype": str(kind) if pa.types.is_integer(kind) or pa.types.is_boolean(kind) else "string"}
