"""`dedup.against`: the rows that earlier OUTPUTs kept take part in a run's dedup, and always stay.

Their signatures are made from their tables alone, so neither their source nor their cache is needed.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra import cache, storage, versions
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner, batches, shares
from jori.schemas.manifest import Manifest
from jori.schemas.tables import PERMUTATIONS, SIGNATURE
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.record import DEFAULT_TOKENS
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.engine.dedup import DedupInput, partitions_factor, send_to_partitions
from jori.tasks.engine.shards import ROWS_PER_TASK, with_columns

if TYPE_CHECKING:
    from jori.tasks.engine.recipe import Recipe

STEP = "earlier"
_BYTES_PER_TASK, _BATCH_CHARS = 64 << 20, 200_000
_FILE_COST_IN_ROWS = 200


class EarlierFile(NamedTuple):
    """One file of an earlier OUTPUT's table."""

    output: str
    name: str
    digest: str  # equal digests mean equal rows
    settings: Mapping[str, Any]  # of its version

    @property
    def tokens(self) -> Tokens:
        """That stand for personal data in it."""
        return self.settings.get("pii", {}).get("tokens", {})

    @property
    def path(self) -> str:
        return f"{self.output}/{self.name}"


class Earlier(NamedTuple):
    versions: dict[str, str]  # by OUTPUT
    files: list[EarlierFile]

    @property
    def version_inputs(self) -> list[Any]:
        """For the version's id, which stays as it was where there are none."""
        return [list(self.versions.items())] if self.versions else []


class Signed(NamedTuple):
    """The cache entry with the `id` and `signature` of each row of an earlier file, and whatever its recipe added."""

    output: str  # that the rows are from
    store: str  # whose cache has the entry
    entry: cache.Entry
    copies: tuple[str, str] | None = None  # the store and the entry of its images that are near copies

    @property
    def rows(self) -> int:
        return int(self.entry.note)

    def load(self) -> pa.Table:
        return cache.get(self.store, self.entry.name)


def find_earlier(recipe: "Recipe", output: str) -> Earlier:
    """The current version of each OUTPUT that `dedup.against` names. Refuses one that the recipe cannot use."""
    earlier = Earlier({}, [])
    named = getattr(getattr(recipe.settings, "dedup", None), "against", ())
    for other in sorted(set(map(storage.absolute, named))):
        if other == output:
            raise UserError(f"dedup.against names this run's own OUTPUT, {output}, so every kept row would go.")
        if not (manifest := versions.manifest_if_output(other)):
            raise UserError(f"dedup.against names {other}, which is not the OUTPUT of a finished run.")
        if not (table := recipe.earlier_table(manifest)):
            raise UserError(
                f"dedup.against names {other}, but {recipe.name} cannot compare its rows with those of {manifest.flow}."
            )
        earlier.versions[other] = manifest.version
        earlier.files.extend(_files(other, manifest, table))
    return earlier


def _files(output: str, manifest: Manifest, table: str) -> list[EarlierFile]:
    names, lineage = manifest.tables[table].files, versions.read_lineage(output, manifest.version)
    if gone := set(names) - versions.files_of(output, manifest.version):
        raise UserError(f"dedup.against names {output}, whose file {min(gone)} has gone.")
    digests = {name: digest for digest, name in lineage.files.items()} if lineage else {}
    return [EarlierFile(output, name, digests.get(name, name), manifest.settings) for name in names]


def sign_earlier(
    runner: Runner, output: str, store: str, earlier: Earlier, sign: Callable[[EarlierFile], pa.Table], depends_on: Any
) -> list[Signed]:
    """Signs the files that no cache has yet, into that of `store`.

    The earlier OUTPUTs' caches count too, so in a weekly series each week's files are signed only once.
    """
    known = {
        key: (folder, entry)
        for folder in ([*earlier.versions, output] if earlier.files else ())
        for key, entry in cache.finished(folder, STEP).items()
    }
    files = {fingerprint(depends_on, file.output, file.digest, file.tokens): file for file in earlier.files}
    lacking = [(key, file) for key, file in files.items() if key not in known]
    stats = storage.overlapped(lacking[0][1].output, lambda job: storage.stat(job[1].path), lacking) if lacking else []
    sizes = {key: stat.size if stat else 0 for (key, _), stat in zip(lacking, stats, strict=True)}
    tasks = shares(lacking, lambda job: sizes[job[0]], _BYTES_PER_TASK, runner.workers)
    for entries in runner.map("sign earlier rows", partial(_sign_files, store, sign), tasks) if tasks else ():
        known |= {key: (store, entry) for key, entry in entries.items()}
    return [Signed(file.output, *known[key]) for key, file in files.items()]


def _sign_files(
    store: str, sign: Callable[[EarlierFile], pa.Table], jobs: list[tuple[str, EarlierFile]]
) -> dict[str, cache.Entry]:
    tables = ((key, sign(file)) for key, file in jobs)
    return {key: cache.put(store, STEP, key, str(len(table)), table) for key, table in tables}


def entries_in(output: str, signed: Iterable[Signed]) -> list[str]:
    """For the lineage, so that `jori gc` keeps them."""
    stored = (entry for file in signed for entry in [(file.store, file.entry.name), file.copies] if entry)
    return [name for store, name in stored if store == output]


def send_earlier(
    runner: Runner,
    scratch: str,
    signed: Sequence[Signed],
    threshold: float,
    load: Callable[[Signed], pa.Table] = Signed.load,
) -> list[DedupInput]:
    """The `earlier` of `find_duplicates`. A row goes by the name OUTPUT#ID."""
    if not (rows := sum(file.rows for file in signed)):
        return []
    partitions = -(-rows // ROWS_PER_TASK) * partitions_factor(threshold)
    tasks = list(batches(signed, lambda file: file.rows + _FILE_COST_IN_ROWS, ROWS_PER_TASK))
    return runner.map("dedup: earlier rows", partial(_send, scratch, partitions, load), tasks)


def _send(scratch: str, partitions: int, load: Callable[[Signed], pa.Table], files: list[Signed]) -> DedupInput:
    def named(file: Signed) -> pa.Table:
        table, prefix = load(file), mask_reference(file.output, DEFAULT_TOKENS)
        names = pa.array([f"{prefix}#{id}" for id in table["id"].to_pylist()], pa.string())
        return pa.table({"id": names, "signature": table["signature"]})

    rows = pa.concat_tables(storage.overlapped(files[0].store, named, files))
    hashes = pa.array(map(xxhash.xxh3_128_digest, rows["signature"].to_pylist()), pa.binary(16))
    unused = np.zeros(len(rows), np.uint64)  # no verdict goes back to these rows
    return send_to_partitions(
        scratch, with_columns(rows, key=unused, content_hash=unused, signature_hash=hashes), partitions
    )


def with_tokens(text: str, before: Tokens, after: Tokens) -> str:
    """A masked text, as if it had been masked with other tokens."""
    for kind, old in before.items():
        if old and old.strip() and (new := after.get(kind)) is not None:
            text = text.replace(old, new)
    return text


def sign_texts(texts: Iterable[str]) -> np.ndarray:
    """One MinHash signature per text."""
    # Numba takes a while to import, and only workers need it.
    from jori.tasks.data.dedup.minhash import sign
    from jori.tasks.data.text import tokens

    signed = (sign(tokens.scan(tokens.pack(batch))) for batch in batches(texts, len, _BATCH_CHARS))
    return np.concatenate(list(itertools.chain([np.empty((0, PERMUTATIONS), np.uint32)], signed)))


def signature_column(signatures: np.ndarray) -> pa.Array:
    return pa.FixedSizeBinaryArray.from_buffers(SIGNATURE, len(signatures), [None, pa.py_buffer(signatures)])
