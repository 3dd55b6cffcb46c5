"""What a version's model replies cost, and what the whole source would after a trial."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from jori.schemas.lineage import Shard
from jori.schemas.manifest import Estimate, Manifest, Usage
from jori.schemas.models import Role

_COUNTED = ("calls", "input_tokens", "output_tokens")


def usage(bill: Counter[str], roles: Mapping[str, Role]) -> list[Usage]:
    counts: dict[tuple[str, str], Counter[str]] = {}
    for name, count in sorted(bill.items()):
        role, purpose, what = name.split("/")
        counts.setdefault((role, purpose), Counter())[what] = count
    return [
        Usage(role=role, model=roles[role].name or "", purpose=purpose, **{what: counted[what] for what in _COUNTED})
        for (role, purpose), counted in counts.items()
    ]


def estimate(records: int, used: Sequence[Usage], factor: Callable[[Usage], float]) -> Estimate:
    def scaled(line: Usage) -> Usage:
        return line.model_copy(update={what: round(getattr(line, what) * factor(line)) for what in _COUNTED})

    return Estimate(records=records, usage=list(map(scaled, used)))


def estimate_by_rows(trial: Manifest, shards: Sequence[Shard], **most_rows: int) -> Estimate:
    """`most_rows` names the purposes that only a sample of the rows is asked for."""
    whole, tried = sum(shard.rows for shard in shards), trial.stages[0].entered

    def factor(line: Usage) -> float:
        most = most_rows.get(line.purpose, whole)
        return min(whole, most) / min(tried, most)

    return estimate(whole, trial.usage, factor)
