"""What the model-driven flows share: a client for a step, and the account of what it cost."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from jori.infra.gates import run_loop
from jori.infra.models.client import COUNTED, Bill, Client, model_client
from jori.infra.models.hosting import check_installed
from jori.schemas.lineage import Shard
from jori.schemas.manifest import Estimate, Manifest, Usage
from jori.schemas.models import Role
from jori.tasks.engine.run import Run

Result = TypeVar("Result")


def converse(run: Run, roles: Mapping[str, Role], work: Callable[[Client], Awaitable[Result]]) -> Result:
    models = run.settings.models
    if run.head and not run.head.manifest.is_trial:  # all that is left to ask may be what failed before
        models = models.model_copy(update={"give_up_after": None})

    async def main() -> Result:
        async with model_client(run.output, models, roles, run.runner, run.hosting, run.reply_scope) as client:
            result = await work(client)
            run.work.model_calls += client.calls
            return result

    return run_loop(main())


def check_servers(run: Run, roles: Mapping[str, Role]) -> None:
    """Before any engine starts. The models that the run starts itself are checked then."""
    check_installed(roles)
    given = {name: role for name, role in roles.items() if isinstance(role.url, list)}
    converse(run, given, lambda client: client.ready(*given))


def check_servers_for_new_input(run: Run, roles: Mapping[str, Role]) -> None:
    """With the same input, stored replies may do; each server is then checked when it is first needed."""
    if run.previous is None or run.previous.inputs != run.source.stamps:
        check_servers(run, roles)


def usage(bill: Bill, roles: Mapping[str, Role]) -> list[Usage]:
    counts: dict[tuple[str, str], Counter[str]] = {}
    for name, count in sorted(bill.items()):
        role, purpose, what = name.split("/")
        counts.setdefault((role, purpose), Counter())[what] = count
    return [
        Usage(
            role=role,
            model=roles[role].name or "",
            purpose=purpose,
            **{what: own[what] for what in COUNTED},
        )
        for (role, purpose), own in counts.items()
    ]


def estimate(records: int, used: Sequence[Usage], factor: Callable[[Usage], float]) -> Estimate:
    def scaled(one: Usage) -> Usage:
        return one.model_copy(update={what: round(getattr(one, what) * factor(one)) for what in COUNTED})

    return Estimate(records=records, usage=list(map(scaled, used)))


def estimate_by_rows(trial: Manifest, shards: Sequence[Shard], **most_rows: int) -> Estimate:
    """`most_rows` names the purposes that only a sample of the rows is asked for."""
    whole, tried = sum(shard.rows for shard in shards), trial.stages[0].entered

    def factor(one: Usage) -> float:
        most = most_rows.get(one.purpose, whole)
        return min(whole, most) / min(tried, most)

    return estimate(whole, trial.usage, factor)
