"""Stops a run whose verifier and labels do not speak of the same coordinates, before more is spent."""

from collections import defaultdict
from collections.abc import Sequence

from jori.infra.concurrency import Limiter, together
from jori.infra.errors import UserError
from jori.infra.models.client import Client
from jori.tasks.recipes.gui.pointing import Viewing
from jori.tasks.recipes.gui.screens import PROBE_SAMPLES, Partition, Question
from jori.tasks.recipes.gui.setup import Setup
from jori.tasks.recipes.gui.verdicts import is_near

# A verifier that is near on 30% is near on 14 of 20 once in 4,000 times, so one that is needs no more asking.
_FIRST_LOOK, _CLEAR_MARGIN = 20, 0.4
_FEWEST_SAMPLES = 50
_MOST_KEPT_BYTES = 256 << 20

Drawn = list[tuple[Question, Viewing]]


async def probe(client: Client, setup: Setup, partitions: Sequence[Partition]) -> dict[str, Viewing]:
    """Returns the screenshots that it opened, as far as memory allows, so that they are not decoded again."""
    by_dataset: dict[str, Drawn] = defaultdict(list)
    for screen in (screen for partition in partitions for screen in partition.candidates):
        viewing = Viewing(client, setup, screen)
        for question in screen.questions:
            by_dataset[question.dataset].append((question, viewing))
    opened: dict[str, Viewing] = {}
    room = _MOST_KEPT_BYTES

    async def check(dataset: str) -> None:
        nonlocal room
        drawn = sorted(by_dataset.pop(dataset), key=lambda pair: pair[0].draw)
        await together(_check(setup, dataset, verifier, drawn) for verifier in setup.profiles)
        for _, viewing in drawn:
            size = 3 * sum(map(len, (viewing.frames or {}).values()))  # with their base64
            if 0 < size <= room and viewing.screen.file not in opened:
                opened[viewing.screen.file] = viewing
                room -= size

    await Limiter(1 + client.window // (2 * _FIRST_LOOK)).map(check, sorted(by_dataset))
    return opened


async def _check(setup: Setup, dataset: str, verifier: str, drawn: Drawn) -> None:
    least = setup.settings.cross_check.min_near_share or 0

    async def hear(question: Question, viewing: Viewing) -> tuple[bool, bool] | None:
        """Whether it is near, and whether it gave a point at all."""
        if not await viewing.is_sound():
            return None
        # A label that is off the screen is one more sign of a wrong space.
        label = viewing.screen.label(question)
        point = await viewing.point(question, verifier) if label else [0, 0]
        return bool(label and is_near(setup.settings, label, point)), bool(point)

    heard: list[tuple[bool, bool]] = []
    for wanted, enough in ((_FIRST_LOOK, least + _CLEAR_MARGIN), (PROBE_SAMPLES, least)):
        while drawn and len(heard) < wanted:
            batch, drawn = drawn[: wanted - len(heard)], drawn[wanted - len(heard) :]
            heard += filter(None, await together(hear(*pair) for pair in batch))
        near = sum(is_close for is_close, _ in heard)
        if near >= round(enough * len(heard), 6):
            return
    if len(heard) >= _FEWEST_SAMPLES:
        silent = sum(not answered for _, answered in heard)
        raise UserError(
            f"The {verifier} verifier is near the label on only {near} of {len(heard)} random samples of the dataset "
            f"{dataset}{f', and gave no readable point on {silent}' if silent else ''}. Its profile "
            f"(models.{verifier}.profile) or the dataset's coordinate space (dataset.space) is most likely wrong, so "
            "the run stopped. If the data really is that hard, lower cross_check.min_near_share."
        )
