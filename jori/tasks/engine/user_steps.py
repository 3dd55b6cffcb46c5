"""Runs a plugin's code over samples. Results are cached per sample, by its content and by the code's source."""

import dataclasses
import functools
import inspect
import itertools
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson
import pyarrow as pa
import xxhash

from jori.infra import cache
from jori.infra.errors import RunError, UserError
from jori.infra.exchange import Inbox, gather, stash
from jori.infra.hashing import fingerprint
from jori.infra.storage.base import StoreDown
from jori.schemas.models import Role
from jori.tasks.engine.plugins import describe_failure, where_it_was_loaded
from jori.tasks.engine.run import Run
from jori.tasks.engine.samples import Models, Reject, Sample

if TYPE_CHECKING:
    from jori.infra.models.client import Client

STEP = "samples"
_ENTRY = pa.schema({"key": pa.binary(16), "outcome": pa.large_binary()})
_CHECKPOINT_SECONDS = 60
_TASKS_PER_WORKER, _MIN_ROWS_PER_TASK = 4, 64
_ROWS_AT_ONCE = 1024


class Outcome(NamedTuple):
    """What a step gave for one sample: a value, or why there is none."""

    value: Any = None
    reason: str | None = None
    detail: str | None = None
    bill: Mapping[str, int] | None = None


class UserStep(NamedTuple):
    name: str
    key: str  # all that its values depend on, besides the samples
    function: Any  # or a class, whose one instance per process is called
    convert: Callable[[Sample, Any], Any]  # makes what it returned fit for JSON, or raises TypeError
    batch: int | None = None
    roles: Sequence[str] = ()
    gpu: bool = False  # if so, it runs in actors, which have a GPU if the cluster does
    signals: Mapping[str, str] = {}  # those that it gives, with their descriptions; several come as a dict

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function.__call__ if inspect.isclass(self.function) else self.function)

    def call(self, *arguments: Any) -> Any:
        function: Any = self.function
        return (_instance(function) if isinstance(self.function, type) else function)(*arguments)


@functools.lru_cache(64)
def _instance(plugin_class: type) -> Any:
    with where_it_was_loaded(plugin_class.__module__):
        return plugin_class()


class SampleGroup(NamedTuple):
    name: str  # which the group keeps from one version to the next
    rows: int
    load: Callable[[int, int], Iterable[Sample]]  # those from one row up to another


class Computed(NamedTuple):
    """The outcomes of one group, in parts."""

    parts: list[tuple[str, Inbox]]  # each after its step's name
    entries: list[str]

    def outcomes(self, step: str) -> dict[str, Outcome]:
        """By the samples' ids."""
        tables = (gather(inbox).to_pydict() for name, inbox in self.parts if name == step)
        return {id: Outcome(*orjson.loads(text)) for table in tables for id, text in zip(*table.values(), strict=True)}


class _Task(NamedTuple):
    output: str
    scratch: str
    number: int  # of its group
    group: SampleGroup
    start: int
    stop: int
    entries: dict[str, list[str]]  # those of its group, by the key of their step


class _Done(NamedTuple):
    computed: Computed
    fresh: Counter[str]  # rows by step


def run_user_steps(
    run: Run, steps: Sequence[UserStep], roles: Mapping[str, Role], groups: Sequence[SampleGroup]
) -> tuple[list[Computed], Counter[str]]:
    """Also returns, by step, the number of samples that were not in the cache."""
    stored = defaultdict(list)
    for key, entry in cache.finished(run.output, STEP).items():
        stored[key.partition("-")[0]].append(entry.name)
    parts_per_group = -(-_TASKS_PER_WORKER * run.runner.workers // max(len(groups), 1))
    tasks = []
    for number, group in enumerate(groups):
        entries = {step.key: stored[fingerprint(step.key, group.name)] for step in steps}
        size = max(-(-group.rows // parts_per_group), _MIN_ROWS_PER_TASK)
        for start in range(0, group.rows, size):
            tasks.append(_Task(run.output, run.scratch, number, group, start, min(start + size, group.rows), entries))

    asking, passes = [step for step in steps if step.is_async], []
    if on_workers := [step for step in steps if not step.is_async and not step.gpu]:
        passes.append(run.runner.map(_label(on_workers), partial(_compute, on_workers), tasks))
    if on_actors := [step for step in steps if not step.is_async and step.gpu]:
        passes.append(run.runner.map_on_actors(_label(on_actors), partial(_compute, on_actors), tasks))
    if asking:
        from jori.tasks.engine.models import ModelStep, ask_groups

        def size_of(task: _Task) -> int:
            return (task.stop - task.start) * len(asking)

        pending, ask, finish = partial(_pending, asking), partial(_ask, asking), partial(_store_answers, asking)
        passes.append(
            ask_groups(run, roles, ModelStep(_label(asking), "samples", size_of, pending, ask, finish), tasks)
        )

    results, fresh = [Computed([], []) for _ in groups], Counter[str]()
    for task, done in itertools.chain.from_iterable(zip(tasks, outputs, strict=True) for outputs in passes):
        results[task.number].parts.extend(done.computed.parts)
        results[task.number].entries.extend(done.computed.entries)
        fresh.update(done.fresh)
    return results, fresh


def _label(steps: Sequence[UserStep]) -> str:
    return ", ".join(step.name for step in steps)


def _key_of(sample: Sample) -> bytes:
    content = sample.id, sample.text, sample.messages, sample.url, sample.metadata, sample.images.hashes
    return xxhash.xxh3_128_digest(orjson.dumps(content, str))


class _StepCache:
    """One step's outcomes for the samples of one task. Entries are only ever added, so tasks may share a group."""

    def __init__(self, task: _Task, step: UserStep) -> None:
        self._task, self._step, self._saved_at = task, step, time.monotonic()
        self._known: dict[bytes, tuple[bytes, str | None]] = {}  # each with its entry, once it has one
        self._unsaved: dict[bytes, bytes] = {}
        self._samples: list[tuple[str, bytes]] = []
        self._fresh = 0
        names = sorted(task.entries[step.key])
        for name, table in zip(names, cache.get_each(task.output, names), strict=True):
            self._known.update((key, (text, name)) for key, text in zip(*table.to_pydict().values(), strict=True))

    def lacking(self, keyed: Sequence[tuple[bytes, Sample]]) -> list[tuple[bytes, Sample]]:
        """Takes every sample of the task, in one or more calls."""
        self._samples += [(sample.id, key) for key, sample in keyed]
        return [(key, sample) for key, sample in keyed if key not in self._known]

    def add(self, key: bytes, outcome: Outcome) -> None:
        self._unsaved[key] = orjson.dumps(tuple(outcome))
        if time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            number = xxhash.xxh3_64_intdigest(b"".join(self._unsaved))
            key = f"{fingerprint(self._step.key, self._task.group.name)}-{number}"
            table = pa.table([list(self._unsaved), list(self._unsaved.values())], schema=_ENTRY)
            name = cache.put(self._task.output, STEP, key, "0", table).name
            self._known.update((key, (text, name)) for key, text in self._unsaved.items())
            self._fresh += len(self._unsaved)
        self._unsaved, self._saved_at = {}, time.monotonic()

    def finish(self, done: _Done) -> None:
        self.save()
        found = [self._known[key] for _, key in self._samples]
        ids, texts = [id for id, _ in self._samples], [text for text, _ in found]
        table = pa.table({"id": pa.array(ids, pa.string()), "outcome": pa.array(texts, pa.large_binary())})
        done.computed.parts.append((self._step.name, stash(self._task.scratch, table)))
        done.computed.entries.extend(sorted({name for _, name in found if name}))
        done.fresh[self._step.name] += self._fresh


def _keyed_batches(task: _Task) -> Iterator[list[tuple[bytes, Sample]]]:
    keyed = ((_key_of(sample), sample) for sample in task.group.load(task.start, task.stop))
    while batch := list(itertools.islice(keyed, _ROWS_AT_ONCE)):
        yield batch


def _finished(caches: Iterable[_StepCache]) -> _Done:
    done = _Done(Computed([], []), Counter())
    for step_cache in caches:
        step_cache.finish(done)
    return done


def _compute(steps: Sequence[UserStep], task: _Task) -> _Done:
    caches = [_StepCache(task, step) for step in steps]
    try:
        for keyed in _keyed_batches(task):
            for step, step_cache in zip(steps, caches, strict=True):
                lacking, size = step_cache.lacking(keyed), step.batch or 1
                for start in range(0, len(lacking), size):
                    keys, samples = zip(*lacking[start : start + size], strict=True)
                    for key, outcome in zip(keys, _call(step, samples), strict=True):
                        step_cache.add(key, outcome)
    except RunError:
        for step_cache in caches:  # the other steps' work stays useful once this one is mended
            step_cache.save()
        raise
    return _finished(caches)


def _copy(sample: Sample) -> Sample:
    """A step may change the turns or the fields that it is given, and the next must not see that."""
    messages, metadata = pickle.loads(pickle.dumps((sample.messages, sample.metadata)))  # quicker than deepcopy
    return dataclasses.replace(sample, messages=messages, metadata=metadata)


def _call(step: UserStep, samples: Sequence[Sample]) -> list[Outcome]:
    try:
        values = list(step.call(list(map(_copy, samples)))) if step.batch else [step.call(_copy(samples[0]))]
        if len(values) != len(samples):
            raise TypeError(f"it returned {len(values)} values for {len(samples)} samples")
        return [Outcome(step.convert(sample, value)) for sample, value in zip(samples, values, strict=True)]
    except (Exception, SystemExit) as error:
        if len(samples) == 1:
            return [_rejected(step, samples[0], error)]
        outcomes = [outcome for sample in samples for outcome in _call(step, [sample])]  # finds the record at fault
        return outcomes if isinstance(error, Reject) else [_rejected(step, samples[0], error)]


def _rejected(step: UserStep, sample: Sample, error: BaseException) -> Outcome:
    """A bad sample costs only itself. Anything else fails the run."""
    if isinstance(error, Reject):
        return Outcome(None, error.reason, error.detail)
    raise failure(step.name, step.function, sample.id, error) from None


def failure(step: str, function: Any, id: str, error: BaseException) -> BaseException:
    if isinstance(error, UserError | RunError | StoreDown):
        return error
    return RunError(f"{step} failed on the record {id!r}: {describe_failure(error, function.__module__)}")


def _pending(steps: Sequence[UserStep], task: _Task) -> list[tuple[int, bytes, Sample]]:
    caches = [_StepCache(task, step) for step in steps]
    return [
        (index, key, sample)
        for keyed in _keyed_batches(task)
        for index, step_cache in enumerate(caches)
        for key, sample in step_cache.lacking(keyed)
    ]


async def _ask(
    steps: Sequence[UserStep], client: "Client", item: tuple[int, bytes, Sample]
) -> tuple[int, bytes, Outcome]:
    from jori.infra.models.service import BadReply

    index, key, sample = item
    step = steps[index]
    models = Models(client, step.roles, step.name)
    try:
        outcome = Outcome(step.convert(sample, await step.call(_copy(sample), models)))
    except (Exception, SystemExit) as raised:
        error: BaseException = raised
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        outcome = _rejected(step, sample, Reject(error.reason, error.detail) if isinstance(error, BadReply) else error)
    return index, key, outcome._replace(bill=models.bill)


def _store_answers(steps: Sequence[UserStep], task: _Task, answers: list[tuple[int, bytes, Outcome]]) -> _Done:
    caches = [_StepCache(task, step) for step in steps]
    for keyed, step_cache in itertools.product(_keyed_batches(task), caches):
        step_cache.lacking(keyed)
    for index, key, outcome in answers:
        caches[index].add(key, outcome)
    return _finished(caches)
