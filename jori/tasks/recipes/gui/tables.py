"""Arrow schemas of the gui flow. A place is [x, y] or [x1, y1, x2, y2], from the top left."""

import pyarrow as pa

from jori.schemas.conversations import CONVERSATIONS
from jori.schemas.tables import IMAGE, PARSED, VERDICT, extended

PLACE = pa.list_(pa.float64())

# A question as it was read, in the step cache. `target`, and the marks in `action`, are still in `space`.
GUI_SAMPLES = extended(
    PARSED.insert(1, pa.field("id_suffix", pa.string())),  # tells the questions of one row apart
    dataset=pa.string(),
    image_root=pa.string(),
    images=pa.list_(pa.string()),  # its one screenshot, as the source names it
    task=pa.string(),  # grounding, action or referring
    domain=pa.string(),
    instruction=pa.string(),  # for referring, the description that is its answer
    target=PLACE,
    action=pa.string(),
    space=pa.string(),  # 0-1, pixels or resized
    max_pixels=pa.int64(),
    unchecked=pa.string(),  # why there is nothing to cross-check
    # For the check of a whole file's coordinates: the label as the file has it, how that was read, and the size that
    # the row gives its screenshot.
    written=PLACE,
    written_space=pa.string(),
    written_box=pa.string(),
    stated_size=pa.list_(pa.float64()),
)

# From here on, places run from 0 to 1. `type` is A, B, C, D or A/C, and null if the sample was not classified.
_SAMPLE = {
    "dataset": pa.string(),
    "task": pa.string(),
    "domain": pa.string(),
    "instruction": pa.string(),
    "target": PLACE,
    "type": pa.string(),
    "unchecked": pa.string(),
}
GUI_KEPT = extended(
    CONVERSATIONS,
    **_SAMPLE,
    width=pa.int32(),
    height=pa.int32(),
    language=pa.string(),
    source_file=pa.string(),
    first=pa.string(),
    second=pa.string(),
    writer=pa.string(),
)
# `audited` marks the random share on which both verifiers are always asked, so it alone gives unbiased shares of A
# and C. A point is null if its verifier was not asked, and empty if it gave none. `opens_image` is true for one sample
# of each screenshot in each dataset, task and domain, for counting images.
GUI_SIGNALS = extended(
    VERDICT,
    **_SAMPLE,
    images=pa.list_(IMAGE),
    opens_image=pa.bool_(),
    std=pa.float64(),
    entropy=pa.float64(),
    audited=pa.bool_(),
    first_point=PLACE,
    second_point=PLACE,
    distance=pa.float64(),  # of the nearer point from the label; 0 inside a box
)
