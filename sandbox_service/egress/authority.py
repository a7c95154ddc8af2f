"""The certificate authority with which the gate stands in for a server, to a sandbox."""

import ssl
import tempfile
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from workcell._server.hosts import is_name

MAX_CACHED_HOSTS = 256
HOST_CERTIFICATE_DAYS = 30

_AUTHORITY_YEARS = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)
_PEM = serialization.Encoding.PEM


class Authority:
    """Its key comes from the seed, so sandboxes that trust it still do after a restart."""

    def __init__(self, seed: bytes) -> None:
        # 31 bytes are always below the curve's order.
        self._key = ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1())
        identifier = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._name = _name(f"Workcell egress gate {identifier.digest.hex()[:8]}")
        self.certificate = (
            self._draft(self._name, self._key, *_AUTHORITY_YEARS, is_authority=True)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
            .decode()
        )
        self._cached = lru_cache(MAX_CACHED_HOSTS)(self._context)

    def context(self, host: str) -> ssl.SSLContext:
        """For a server with this canonical name or address. It may block."""
        return self._cached(host, date.today())

    def _context(self, host: str, _day: date) -> ssl.SSLContext:
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        period = now - timedelta(days=1), now + timedelta(days=HOST_CERTIFICATE_DAYS)
        name = x509.DNSName(host) if is_name(host) else x509.IPAddress(ip_address(host))
        certificate = (
            self._draft(_name("Workcell egress gate"), key, *period, is_authority=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION
        with tempfile.NamedTemporaryFile() as file:  # ssl reads a key only from a file.
            unencrypted = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            file.write(key.private_bytes(_PEM, *unencrypted) + certificate.public_bytes(_PEM))
            file.flush()
            context.load_cert_chain(file.name)
        return context

    def _draft(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        start: datetime,
        end: datetime,
        *,
        is_authority: bool,
    ) -> x509.CertificateBuilder:
        """With the extensions that strict clients, such as Python 3.13, insist on."""
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        own = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        serial = x509.random_serial_number()
        return (
            x509.CertificateBuilder(self._name, subject, key.public_key(), serial, start, end)
            .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(own, critical=False)
            .add_extension(issuer, critical=False)
        )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
