"""Which layout a file is in."""

from collections import Counter
from collections.abc import Iterable

from jori.tasks.recipes.gui.layouts.aguvis import AGUVIS
from jori.tasks.recipes.gui.layouts.groundcua import GROUNDCUA
from jori.tasks.recipes.gui.layouts.gta1 import GTA1
from jori.tasks.recipes.gui.layouts.jedi import JEDI
from jori.tasks.recipes.gui.layouts.own import JORI
from jori.tasks.recipes.gui.layouts.prose import PROSE
from jori.tasks.recipes.gui.layouts.questions import Fields
from jori.tasks.recipes.gui.layouts.scalecua import SCALECUA

# A row is in the first that recognises it.
LAYOUTS = {
    "jori": JORI,
    "gta1": GTA1,
    "jedi": JEDI,
    "aguvis": AGUVIS,
    "scalecua": SCALECUA,
    "groundcua": GROUNDCUA,
    "plain conversation": PROSE,
}


def recognise(rows: Iterable[Fields]) -> str | None:
    """The layout of most rows. Plain conversations count only where there is no other."""
    votes = Counter(next((name for name, layout in LAYOUTS.items() if layout.recognises(row)), None) for row in rows)
    return max(filter(None, votes), key=lambda name: (LAYOUTS[name] is not PROSE, votes[name]), default=None)
