"""Arrow schemas of the reasoning flow. Ids look like IMAGE, IMAGE#q3 or IMAGE#c1, and IMAGE#q3/t1."""

import pyarrow as pa

from jori.schemas.conversations import CONVERSATIONS, MESSAGE
from jori.schemas.tables import IMAGE, PARSED, VERDICT, extended

_TEXTS = pa.list_(pa.string())
# A box is [x1, y1, x2, y2].
OBJECT = pa.struct({"tag": pa.string(), "box": pa.list_(pa.float64())})

# An image as it was read, in the step cache. `objects` is null if none were given, and empty if there are none.
PHOTOS = extended(
    PARSED,
    image_root=pa.string(),
    images=_TEXTS,  # its one image, as the source names it
    caption=pa.string(),
    objects=pa.list_(OBJECT),
    in_pixels=pa.bool_(),  # of the upright image; otherwise its boxes run from 0 to 1
)

# `level` is single or composed. `answer` is a letter. `messages` is the user's turn alone in `problems` and
# `preferences`, and `box` runs from 0 to 1.
_PROBLEM = {
    "image_id": pa.string(),
    "level": pa.string(),
    "language": pa.string(),
    "question": pa.string(),
    "options": _TEXTS,
    "answer": pa.string(),
    "solve_rate": pa.float64(),
}
PROBLEMS = extended(
    CONVERSATIONS,
    **_PROBLEM,
    object=OBJECT,
    parts=_TEXTS,
    steps=_TEXTS,
    agreement=pa.float64(),
    rollouts=pa.int32(),
    writer=pa.string(),
    solver=pa.string(),
)
# `think` is `short`, `cue` and what the thinker added. `kind` is corrected if `short` was wrong, and else confirmed.
TRACES = extended(
    CONVERSATIONS,
    problem=pa.string(),
    **_PROBLEM,
    think=pa.string(),
    short=pa.string(),
    cue=pa.string(),
    kind=pa.string(),
    writer=pa.string(),
    solver=pa.string(),
    thinker=pa.string(),
)
# `kind` is correctness or compactness.
PREFERENCES = extended(
    CONVERSATIONS,
    chosen=pa.list_(MESSAGE),
    rejected=pa.list_(MESSAGE),
    problem=pa.string(),
    **_PROBLEM,
    kind=pa.string(),
)

# Of one image's questions before dedup: the mean cosine distance of their pairs, and the share of near-duplicates.
SPREAD = pa.struct({"questions": pa.int32(), "distance": pa.float64(), "repeats": pa.float64()})
BEHAVIOURS = pa.struct({"subgoals": pa.int32(), "verification": pa.int32(), "backtracking": pa.int32()})
# A row for each image, problem and trace; `unit` says which, as the funnel does. All three have the one `images` entry.
# Spreads and behaviours are there for a sample of the images.
REASONING_SIGNALS = extended(
    VERDICT,
    unit=pa.string(),
    image_id=pa.string(),
    images=pa.list_(IMAGE),
    caption=pa.string(),
    objects=pa.list_(OBJECT),
    grounded_spread=SPREAD,
    caption_spread=SPREAD,
    level=pa.string(),
    similarity=pa.float64(),
    agreement=pa.float64(),
    solve_rate=pa.float64(),
    kind=pa.string(),
    short_behaviours=BEHAVIOURS,
    long_behaviours=BEHAVIOURS,
)
