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
Pair = tuple[bytes, bytes]
"""A private key, and its certificate or public key."""


def new_authority() -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    draft = _draft(_AUTHORITY, key, _AUTHORITY_DAYS)
    draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return _signed(draft.add_extension(signs_certificates, critical=True), key, key)


def new_server_certificate(host: str, authority_key: Path) -> Pair:
    """It also names loopback, where the proxy and `flwr` reach the SuperLink."""
    signer, key = read_key(authority_key), ec.generate_private_key(ec.SECP256R1())
    names = [_name_of(each) for each in dict.fromkeys([host, "localhost", "127.0.0.1"])]
    draft = _draft(_SERVER, key, _SERVER_DAYS)
    for extension in (
        x509.SubjectAlternativeName(names),
        x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        draft = draft.add_extension(extension, critical=False)
    return _signed(draft, key, signer)


def new_node_key() -> Pair:
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    return private, key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    for load in (serialization.load_ssh_private_key, serialization.load_pem_private_key):
        with suppress(OSError, TypeError, ValueError):
            if isinstance(key := load(path.read_bytes(), None), ec.EllipticCurvePrivateKey):
                return key
    raise InputError(f"{path} is missing or unreadable, or is no private key. Restore it.")


def describe(certificate: Path) -> str:
    read = x509.load_pem_x509_certificate(certificate.read_bytes())
    return (
        f"{certificate.name} is valid until {read.not_valid_after_utc:%Y-%m-%d}, and has the "
        f"SHA-256 fingerprint {read.fingerprint(hashes.SHA256()).hex()}."
    )


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    draft = x509.CertificateBuilder(
        issuer_name=_AUTHORITY,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
    )
    # A day early, so that a slow clock is reported as that, and not as a bad certificate.
    draft = draft.not_valid_before(now - timedelta(1)).not_valid_after(now + timedelta(days))
    identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    return draft.add_extension(identifier, critical=False)


def _signed(
    draft: x509.CertificateBuilder,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
) -> Pair:
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, draft.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)


def _name_of(host: str) -> x509.GeneralName:
    with suppress(ValueError):
        return x509.IPAddress(ip_address(host))
    return x509.DNSName(host)
