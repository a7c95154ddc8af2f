"""The form of a scoped token: claims with a signature, so that nothing has to be stored."""

import base64
import hmac
from collections.abc import Callable

from pydantic import BaseModel

from workcell._server.scopes import Scope

SCOPED_PREFIX = "wcs_"
MAX_TOKEN_CHARS = 1024

Digest = Callable[[bytes], bytes]
"""A keyed hash, whose key all replicas have."""


class Claims(BaseModel):
    tenant: str
    parent: str
    """The name of the token that asked for this one; empty for the operator's."""
    scope: Scope
    expires: float


def sign(claims: Claims, parent_hash: str, digest: Digest) -> str:
    return _signed(SCOPED_PREFIX + _encoded(claims.model_dump_json().encode()), parent_hash, digest)


def unverified_claims(token: str) -> Claims | None:
    if len(token) > MAX_TOKEN_CHARS or not token.isascii():
        return None
    try:
        payload = token.removeprefix(SCOPED_PREFIX).partition(".")[0]
        return Claims.model_validate_json(base64.urlsafe_b64decode(payload + "=="))
    except ValueError:
        return None


def is_genuine(token: str, parent_hash: str, digest: Digest) -> bool:
    return hmac.compare_digest(token, _signed(token.partition(".")[0], parent_hash, digest))


def _signed(text: str, parent_hash: str, digest: Digest) -> str:
    """The signature covers the parent's hash, so a new operator's token ends the old one's too."""
    return f"{text}.{_encoded(digest(f'scoped token {parent_hash} {text}'.encode()))}"


def _encoded(data: bytes) -> str:
    """With no padding, which a WebSocket's subprotocol can't hold."""
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
