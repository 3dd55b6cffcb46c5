"""Arrow schemas of the multi-image flow."""

import pyarrow as pa

from jori.schemas.conversations import FULL_CONVERSATIONS
from jori.schemas.tables import IMAGE, REJECTED, VERDICT, extended

# `method` is null but for a twin. `changed_image` counts from 1 among the images of its original.
_PAIRING = {
    "answerable": pa.bool_(),
    "counterpart": pa.string(),
    "method": pa.string(),
    "turn": pa.int32(),  # the original's question that a twin asks, from 1
    "changed_image": pa.int32(),
    "language": pa.string(),
}
KEPT = extended(FULL_CONVERSATIONS, **_PAIRING, source_file=pa.string(), source_row=pa.int64(), verifier=pa.string())
SIGNALS = extended(
    VERDICT,
    twin=pa.bool_(),  # made by this flow
    **_PAIRING,
    images=pa.list_(IMAGE),
    luck=pa.float64(),  # a row is drawn for a twin if this is under `share`; null if it never is
    # These four describe the first multiple-choice question. Places count from 1, and are null for no option.
    options=pa.int32(),
    right_option=pa.int32(),
    none_option=pa.int32(),
    shortened=pa.bool_(),  # whether it lost an option
    check=pa.string(),  # the verifier's reasoning
)
TABLES = {"kept": KEPT, "rejected": REJECTED, "signals": SIGNALS}
