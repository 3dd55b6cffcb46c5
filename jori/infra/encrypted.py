"""Values that one step of a run sets aside for a later one, and that nobody may read from storage.

The key exists only in the memory of the run's processes, so what a killed run leaves behind cannot be decrypted.
"""

import os
import pickle
from dataclasses import dataclass, field
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from jori.infra import storage
from jori.infra.zstandard import zstd

_NONCE_BYTES = 12


@dataclass(frozen=True)
class EncryptedFolder:
    path: str
    key: bytes = field(default_factory=lambda: os.urandom(32), repr=False)

    def put(self, name: str, value: Any) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        content = AESGCM(self.key).encrypt(nonce, zstd.compress(pickle.dumps(value), -1), name.encode())
        storage.write(f"{self.path}/{name}", nonce + content, durable=False)

    def get(self, name: str) -> Any:
        """Decryption authenticates the content, so only what this run wrote is ever unpickled."""
        content = storage.read(f"{self.path}/{name}")
        packed = AESGCM(self.key).decrypt(content[:_NONCE_BYTES], content[_NONCE_BYTES:], name.encode())
        return pickle.loads(zstd.decompress(packed))
