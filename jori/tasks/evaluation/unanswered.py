"""Items that got no reply to score, through no fault of the model. There is no score while there are any."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jori.infra.errors import RunError
from jori.tasks.evaluation.items import Item
from jori.tasks.evaluation.reading import Suite, full_id

_SETTING = "leave_out"
_CAUSES_SHOWN = 3


class Unanswered(RunError):
    """Its message ends in the setting that leaves the items out."""


def unanswered(suite: Suite, left_out: Sequence[str], refusals: Sequence[tuple[Item, str]]) -> RunError:
    """`refusals` has each item with what the server said."""
    causes = Counter(cause for _, cause in refusals).most_common()
    told = "; ".join(f"{count:,} × {cause.rstrip('.')}" for cause, count in causes[:_CAUSES_SHOWN])
    message = (
        f"There is no score yet, because {len(refusals):,} of the {len(suite.items):,} items got no answer "
        f"({told}{'; and others' * (len(causes) > _CAUSES_SHOWN)}). Raise the server's limits, or lower max_pixels or "
        "pages.longest_side, and run the same command: the replies so far are kept."
    )
    if len(refusals) == len(suite.items):
        return RunError(message)
    ids = [full_id(item) if item.id in suite.shared_ids else item.id for item, _ in refusals]
    value = shlex.quote(json.dumps([*left_out, *ids], ensure_ascii=False))
    return Unanswered(f"{message} Or score the other items alone, with:\n--set {_SETTING}={value}")


@contextmanager
def settings_under(section: str) -> Iterator[None]:
    """For a flow that has evaluate's settings as one of its sections."""
    try:
        yield
    except Unanswered as error:
        raise RunError(str(error).replace(f"\n--set {_SETTING}=", f"\n--set {section}.{_SETTING}=")) from None
