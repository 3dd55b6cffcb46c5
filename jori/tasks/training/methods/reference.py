"""DPO's reference log-probabilities: worked out once, before the stage's first step, and kept with its checkpoints."""

import itertools
import math
import time

import numpy as np
import torch
import xxhash

from jori.infra import storage
from jori.tasks.training.methods.base import Method
from jori.tasks.training.packs import Pack, Sample
from jori.tasks.training.step import sample_log_probs, unreadable_samples

Known = dict[int, float]  # by a sample's key; NaN if its image could not be read
_ENTRY = np.dtype([("key", "<u8"), ("log_prob", "<f8")])
_SECONDS_A_SAVE = 300


def key_of(sample: Sample) -> int:
    paths = "\n".join(image.path for image in sample.images).encode(errors="replace")
    return xxhash.xxh3_64_intdigest(sample.tokens.tobytes() + sample.learned.tobytes() + paths)


def looked_up(known: Known, pack: Pack) -> np.ndarray:
    return np.array([known.get(key_of(sample), math.nan) for sample in pack])


@torch.no_grad()
def reference_log_probs(method: Method) -> Known:
    """The lanes are read to the stage's end, so no second model is held, and each pair costs one pass in all."""
    mesh, steps = method.mesh, method.job.plan.stages[method.stage].steps
    path = f"{method.job.checkpoint_folder}/reference-{method.stage}"
    whole, partial = f"{path}.bin", f"{path}-so-far.bin"
    found = mesh.gathered(next(filter(storage.stat, (whole, partial)), None))[0]
    known: Known = dict(np.frombuffer(storage.read(found), _ENTRY).tolist()) if found else {}
    if found == whole:
        return known

    def save(file: str) -> float:
        if mesh.rank == 0:
            storage.write(file, np.array(list(known.items()), _ENTRY).tobytes())
        return time.monotonic()

    readers, saved = method.readers({}).values(), time.monotonic()
    training = (reader.next_pack()[0] for _ in range(steps) for reader in readers)
    for pack in itertools.chain((pack for pack, _ in method.held_out_turns()), training):
        pairs = zip(pack[::2], pack[1::2], strict=True)
        new = [sample for pair in pairs if not all(key_of(one) in known for one in pair) for sample in pair]
        if mesh.most(len(new)):
            loaded = method.load(new or pack[:2])
            logs = sample_log_probs(method.learner, loaded).cpu().numpy()
            logs[unreadable_samples(mesh, [loaded])[0]] = math.nan
            for own in mesh.gathered(dict(zip(map(key_of, new), logs.tolist(), strict=False))):
                known.update({key: value for key, value in own.items() if key not in known})
            if time.monotonic() - saved > _SECONDS_A_SAVE:
                saved = save(partial)
    method.learner.release()
    save(whole)
    return known
