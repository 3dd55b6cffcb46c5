"""Why images were dropped: how many for each problem, and some to look at."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.tasks.report.shortlists import Candidate

SHOWN = 6
# The setting behind a problem.
SETTINGS = {"too_small": "images.min_side", "extreme_aspect": "images.max_aspect", "repeated": "images.max_repeats"}


class Picture(NamedTuple):
    reference: str | None
    location: str | None
    width: int | None
    height: int | None
    problem: str | None

    @classmethod
    def of(cls, image: dict) -> "Picture":
        return cls(*(image[name] for name in cls._fields))


def summarise_images(
    lists: pa.ListArray, places: np.ndarray
) -> tuple[Counter[str | None], dict[tuple[str, str], list[Candidate]]]:
    """Counts by problem (None: usable), and shortlists: `dropped` for each problem, `spared` for those with a limit."""
    images, rows = lists.flatten(), lists.value_parent_indices().to_numpy()
    problems = images.field("problem")
    counts = Counter({entry["values"]: entry["counts"] for entry in pc.value_counts(problems).to_pylist()})
    width, height = (images.field(side).to_numpy(zero_copy_only=False) for side in ("width", "height"))
    short = np.minimum(width, height)
    # How far an image is on the safe side of each limit.
    margins = {"too_small": short, "extreme_aspect": -np.maximum(width, height) / np.maximum(short, 1)}
    identities = pc.coalesce(images.field("hash"), images.field("reference"), "")

    def shortlist(among: pa.BooleanArray, scores: np.ndarray) -> list[Candidate]:
        order = pc.indices_nonzero(among).to_numpy()
        order = order[np.argsort(scores[order], kind="stable")]
        ranked = identities.take(order)
        # A logo on every page is shown once.
        firsts = order[pc.index_in(pc.unique(ranked)[:SHOWN], ranked).to_numpy()].tolist()
        return [
            Candidate(
                (float(scores[index]), int(places[rows[index]]), index),
                identities[index].as_py(),
                Picture.of(images[index].as_py()),
            )
            for index in firsts
        ]

    shortlists = {("spared", problem): shortlist(problems.is_null(), margin) for problem, margin in margins.items()}
    for problem in filter(None, counts):
        shortlists["dropped", problem] = shortlist(
            pc.equal(problems, problem), -margins.get(problem, np.zeros(len(images)))
        )
    return counts, shortlists
