"""What `jori gc` found."""

from rich.filesize import decimal

from jori.tasks.engine.garbage import Sweep


def print_sweep(sweep: Sweep, deleted: bool) -> None:
    for item in sweep.garbage:
        size = decimal(sum(file.size for file in item.files))
        print(f"{'Removed' if deleted else 'Can remove'} {item.what}: {len(item.files):,} files, {size}")
    for sentence in sweep.spared:
        print(sentence)
    if not sweep.garbage:
        print("Nothing to remove.")
    elif not deleted:
        print("Nothing was removed; add --delete to do so.")
