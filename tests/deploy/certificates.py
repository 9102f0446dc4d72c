"""A certificate authority for tests."""

import secrets
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class Authority:
    def __init__(self):
        self._key, self._name = ec.generate_private_key(ec.SECP256R1()), _new_name()
        self.pem = self._sign(self._name, self._key, x509.BasicConstraints(ca=True, path_length=0), days=1)

    def issue(self, *hostnames, days=1):
        """The entries of a Kubernetes TLS Secret."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(map(_named, hostnames))
        return {
            "ca.crt": self.pem,
            "tls.crt": self._sign(_new_name(), key, names, days),
            "tls.key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        }

    def _sign(self, subject, key, extension, days):
        now = datetime.now(UTC)
        validity = now - timedelta(days=9), now + timedelta(days=days)
        draft = x509.CertificateBuilder(self._name, subject, key.public_key(), 1, *validity)
        signed = draft.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(Encoding.PEM).decode()


def _named(host):
    return x509.IPAddress(ip_address(host)) if host[-1].isdigit() else x509.DNSName(host)


def _new_name():
    return x509.Name.from_rfc4514_string(f"CN={secrets.token_hex(4)}")
