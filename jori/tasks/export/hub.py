"""An export to a dataset repository on the Hugging Face Hub: written to a scratch folder, then sent as one commit."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.locks import lease, new_scratch
from jori.infra.progress import console
from jori.infra.runner import batches
from jori.infra.storage import hub
from jori.infra.storage.hub_address import HubAddress, parse_address
from jori.tasks.export.folder import RECORD, refuse_foreign_files

MAX_FILES = 25_000  # the Hub's limit for one commit
_BYTES_PER_UPLOAD = 512 << 20


class Target(NamedTuple):
    address: HubAddress
    public: bool
    head: HubAddress | None  # at the commit that was checked; None if the repository is yet to be made
    is_private: bool


def check_target(to: str, public: bool) -> Target:
    address = parse_address(to)
    if address.is_pinned:
        raise UserError(f"{to} names a commit, which cannot change. Name a branch, or none for main.")
    if not get_token():
        raise UserError("An export to the Hub needs a token that may write. Set HF_TOKEN, or run `hf auth login`.")
    try:
        commit, is_private = hub.head_commit(address)
    except hub.NoRepository:
        if address.revision != "main":
            raise
        return Target(address, public, None, not public)
    if not is_private and not public:
        raise UserError(f"The dataset {address.repository} is public. Add --public if all may see this export.")
    hub.request(address, partial(HfApi().auth_check, address.repository, repo_type="dataset", write=True))
    head = address._replace(revision=commit)
    refuse_foreign_files(str(head))
    return Target(address, public, head, is_private)


def refuse_many_files(count: int) -> None:
    if count > MAX_FILES:
        raise UserError(
            f"This export has about {count:,} files, and the Hub takes {MAX_FILES:,} in one commit. "
            "The formats huggingface and webdataset keep the images within their shards."
        )


@contextmanager
def scratch_folder(output: str) -> Iterator[str]:
    """Within OUTPUT, which every worker reaches and which has room, unless that cannot be written to."""
    with ExitStack() as stack:
        try:
            storage.check_writable(output)
        except UserError:
            yield stack.enter_context(tempfile.TemporaryDirectory(prefix="jori"))
        else:
            stack.enter_context(lease(output, scratch := new_scratch(output)))
            stack.callback(storage.delete, [f"{scratch}/export/{RECORD}"])  # a hidden file, which the lease leaves
            yield f"{scratch}/export"


def upload(folder: str, target: Target, message: str) -> list[str]:
    """Replaces the earlier export. Gives any warnings."""
    files = [*storage.list_files(folder), *filter(None, [storage.stat(f"{folder}/{RECORD}")])]
    refuse_many_files(len(files))
    api, address = HfApi(), target.address
    where: dict[str, Any] = {"repo_id": address.repository, "repo_type": "dataset"}
    if not target.head:
        try:
            hub.request(address, partial(api.create_repo, **where, private=not target.public, exist_ok=True))
        except hub.NoRepository:
            raise UserError(f"Cannot create {address.repository}. Check its owner, and what HF_TOKEN may do.") from None
        target = check_target(str(address), target.public)  # somebody else may have made it meanwhile
    assert target.head
    where["revision"] = address.revision

    def name(file: storage.File, root: str) -> str:
        return f"{address.path}{file.path.removeprefix(root)}".lstrip("/")

    additions = []
    for some in batches(files, lambda file: file.size, _BYTES_PER_UPLOAD):
        paths = [file.path for file in some]
        contents: Any = storage.overlapped(folder, storage.read, paths) if storage.is_remote(folder) else paths
        added = [CommitOperationAdd(name(file, folder), content) for file, content in zip(some, contents, strict=True)]
        _send(address, partial(api.preupload_lfs_files, additions=added, **where))  # which lets go of the contents
        additions += added
    earlier = {name(file, str(target.head)) for file in storage.list_files(str(target.head))}
    stale = sorted(earlier - {addition.path_in_repo for addition in additions})
    operations = [*additions, *map(CommitOperationDelete, stale)]
    commit = partial(api.create_commit, operations=operations, commit_message=message, **where)
    made = _send(address, partial(commit, parent_commit=target.head.revision))
    console.print(f"Committed {address._replace(revision=made.oid)}")
    stays_private = f"The dataset {address.repository} stays private. Its settings on the Hub can make it public."
    return [stays_private] * (target.public and target.is_private)


def _send(address: HubAddress, send: Callable[[], Any]) -> Any:
    try:
        return hub.request(address, send)
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
        raise RunError(f"{address} got another commit during this export. Export again.") from None
    except (RuntimeError, ValueError) as error:  # what the library makes of a failed upload or a refused card
        raise RunError(f"The upload to {address} failed, and nothing was committed. {error}") from None
