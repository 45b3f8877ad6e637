"""The sites of a secure sum and their X25519 keys. Each site pins its copy in its state folder."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tomli_w
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from lipfed_flwr.core.errors import RefusalError

ROSTER, PRIVATE_KEY = "roster.toml", "sum.key"


@dataclass(frozen=True)
class Roster:
    """Its file has a line `NAME = "KEY"` for each site."""

    keys: dict[str, bytes]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ValueError` unless each site has a usable key of its own."""
        keys, trial = {}, X25519PrivateKey.generate()
        for site, key in sorted(tomllib.loads(text).items()):
            try:
                keys[site] = bytes.fromhex(key)
                trial.exchange(X25519PublicKey.from_public_bytes(keys[site]))
            except (TypeError, ValueError):
                raise ValueError(f"{site!r} has no usable key") from None
            if not site.isprintable():
                raise ValueError(f"{site!r} is not a site's name")
        if len(set(keys.values())) < len(keys):
            raise ValueError("two sites have the same key")
        return cls(keys)

    @classmethod
    def pinned_in(cls, folder: Path) -> Self | None:
        try:
            return cls.parse((folder / ROSTER).read_text("utf-8"))
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise RefusalError(f"its {ROSTER} is damaged: {error}. Pin it again.") from None

    @property
    def text(self) -> str:
        return tomli_w.dumps({site: key.hex() for site, key in self.keys.items()})

    @property
    def fingerprint(self) -> str:
        """It follows from the names and the keys, and not from their order."""
        pairs = sorted((site, key.hex()) for site, key in self.keys.items())
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()


def new_key() -> bytes:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return X25519PrivateKey.generate().private_bytes(*form, serialization.NoEncryption())


def read_key(folder: Path) -> X25519PrivateKey:
    try:
        key = serialization.load_pem_private_key((folder / PRIVATE_KEY).read_bytes(), None)
    except (FileNotFoundError, TypeError, ValueError):
        key = None
    if not isinstance(key, X25519PrivateKey):
        raise RefusalError(
            f"its {PRIVATE_KEY} is missing or damaged. Move it away and repeat `lipfed setup`. "
            "All sites then need a new roster."
        )
    return key


def public_key(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def simulated_key(client: int) -> X25519PrivateKey:
    """Anyone can make it, so it protects nothing."""
    return X25519PrivateKey.from_private_bytes(hashlib.sha256(b"%d" % client).digest())
