"""The server's certificates, and a node's key."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from lipfed_flwr.core.errors import InputError

_AUTHORITY = x509.Name.from_rfc4514_string("CN=lipfed-flwr authority")
_SERVER = x509.Name.from_rfc4514_string("CN=lipfed-flwr server")
_AUTHORITY_DAYS, _SERVER_DAYS = 3650, 825
Key = ec.EllipticCurvePrivateKey
Pair = tuple[bytes, bytes]
"""A private key, and its certificate or public key."""


def new_authority() -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    extensions = [x509.BasicConstraints(ca=True, path_length=0), signs_certificates]
    return _certified(_AUTHORITY, key, key, _AUTHORITY_DAYS, extensions)


def new_server_certificate(host: str, authority_key: Path) -> Pair:
    """It also names loopback, where the proxy and `flwr` reach the SuperLink."""
    signer, key = read_key(authority_key), ec.generate_private_key(ec.SECP256R1())
    names = [_name_of(each) for each in dict.fromkeys([host, "localhost", "127.0.0.1"])]
    extensions = [
        x509.SubjectAlternativeName(names),
        x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    return _certified(_SERVER, key, signer, _SERVER_DAYS, extensions)


def new_node_key() -> Pair:
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    return private, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_key(path: Path) -> Key:
    for load in (serialization.load_ssh_private_key, serialization.load_pem_private_key):
        with suppress(OSError, TypeError, ValueError):
            if isinstance(key := load(path.read_bytes(), None), Key):
                return key
    raise InputError(f"{path} is missing or unreadable, or is no private key. Restore it.")


def describe(certificate: Path) -> str:
    read = x509.load_pem_x509_certificate(certificate.read_bytes())
    return (
        f"{certificate.name} is valid until {read.not_valid_after_utc:%Y-%m-%d}, and has the "
        f"SHA-256 fingerprint {read.fingerprint(hashes.SHA256()).hex()}."
    )


def _certified(
    subject: x509.Name, key: Key, signer: Key, days: int, extensions: list[x509.ExtensionType]
) -> Pair:
    now, public = datetime.now(UTC), key.public_key()
    draft = x509.CertificateBuilder(_AUTHORITY, subject, public, x509.random_serial_number())
    # A day early, so that a slow clock is reported as that, and not as a bad certificate.
    draft = draft.not_valid_before(now - timedelta(1)).not_valid_after(now + timedelta(days))
    draft = draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
    for extension in extensions:
        draft = draft.add_extension(extension, critical=subject == _AUTHORITY)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, draft.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)


def _name_of(host: str) -> x509.GeneralName:
    with suppress(ValueError):
        return x509.IPAddress(ip_address(host))
    return x509.DNSName(host)
