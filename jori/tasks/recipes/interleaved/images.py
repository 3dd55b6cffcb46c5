"""The images stage: which of a document's images it can use."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.errors import UserError
from jori.schemas.interleaved import InterleavedImageSettings, InterleavedSettings
from jori.schemas.tables import IMAGE
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.engine.images import Survey, explain, survey_images
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, with_columns
from jori.tasks.recipes.interleaved.rules import text_rules

_OR_GO_WITHOUT = "To keep documents without images, add --set images.min_images=0."


def look_at_images(run: Run[InterleavedSettings], measured: Measured) -> Survey:
    settings = run.settings.images
    if settings.min_images and not any(shard.images for shard in measured.shards):
        raise UserError(
            f"No document in {run.source.given} names an image. If a field holds them, name it with "
            f"--set columns.images=FIELD. {_OR_GO_WITHOUT}"
        )
    survey = survey_images(run, measured, text_rules(run.settings), settings, private=True)
    causes = [cause for cause, _ in survey.unfound.most_common()]
    if settings.min_images and causes and not survey.found:
        raise UserError(
            f"No image was found: {explain(causes[0], survey)} One is {survey.examples[causes[0]]!r}. {_OR_GO_WITHOUT}"
        )
    run.warnings += [explain(cause, survey) for cause in causes]
    # These are the last warnings that name a file.
    run.warnings[:] = [mask_reference(warning, run.settings.pii.tokens.model_dump()) for warning in run.warnings]
    return survey


def with_images(
    signals: pa.Table,
    needed: np.ndarray,
    looks: pa.Table,
    repeated: Sequence[pa.Table],
    settings: InterleavedImageSettings,
) -> pa.Table:
    """Give the `needed` rows their judged `images` and a count of `usable_images`. Rows never looked at get nulls."""
    rows = np.searchsorted(signals["key"].to_numpy(), looks["key"].to_numpy())
    looks, rows = looks.filter(needed[rows]), rows[needed[rows]]
    short, long = (pick(looks["width"], looks["height"]) for pick in (pc.min_element_wise, pc.max_element_wise))
    aspect = pc.divide(long, pc.cast(short, pa.float64()))
    logos = pa.concat_tables(repeated)["hash"].combine_chunks() if repeated else pa.array([], pa.string())
    problem = looks["problem"]
    for name, fails in {
        "too_small": pc.less(short, settings.min_side),
        "extreme_aspect": pc.greater_equal(aspect, settings.max_aspect or np.inf),
        "repeated": pc.is_in(looks["hash"], logos),
    }.items():
        problem = pc.coalesce(problem, pc.if_else(fails, name, None))

    images = with_columns(looks, problem=problem).select(IMAGE.names).to_struct_array().cast(IMAGE).combine_chunks()
    offsets = np.searchsorted(rows, np.arange(len(signals) + 1)).astype(np.int32)
    unknown = ~needed | (np.diff(offsets) != pc.list_value_length(signals["images"]).to_numpy())
    usable = np.bincount(rows[problem.is_null().to_numpy()], minlength=len(signals)).astype(float)
    return with_columns(
        signals,
        images=pa.ListArray.from_arrays(offsets, images, mask=pa.array(unknown)),
        usable_images=pa.array(usable, mask=unknown),
    )
