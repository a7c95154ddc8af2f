"""Keeps a credential out of the answer of a server that repeats it."""

import base64
import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from workcell._server.secret_forms import escaped

# Anything shorter would turn up in downloads by chance.
MIN_SECRET_BYTES = 6
# So would a password that is a plain word.
MAX_WORD_LENGTH = 15
INFLATED_PIECE_BYTES = 256 * 1024
MAX_HELD_BYTES = 1024 * 1024

# Servers also put these in Content-Encoding, and mean no encoding.
_UNENCODED = {b"", b"identity", b"none", b"utf-8", b"binary", b"aws-chunked"}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class UnsafeAnswerError(Exception):
    """The argument ends the sentence "Can't get an answer from HOST: ..."."""


def secret_forms(value: str) -> frozenset[bytes]:
    """A header's value, its token and its Basic password, each also as text formats escape it."""
    scheme, _, token = value.partition(" ")
    # With the token gone, the scheme may stay.
    secrets = [token.strip() if len(token.strip()) >= MIN_SECRET_BYTES else value]
    if token and not scheme.isalpha():
        secrets.append(value)
    if scheme.lower() == "basic":
        with suppress(ValueError):
            pair = base64.b64decode(token).decode().strip()
            user, _, password = pair.partition(":")
            # Some hosts take the token as the user's name, with a placeholder for a password.
            key = user if password in ("", "x", "x-oauth-basic") else password
            is_word = key.isalpha() and len(key) <= MAX_WORD_LENGTH
            secrets += [pair] if is_word else [pair, key]
    forms = set()
    for secret in secrets:
        if len(secret) >= MIN_SECRET_BYTES:
            as_gson_writes_it = json.dumps(secret)[1:-1].replace("=", "\\u003d")
            forms |= {secret, as_gson_writes_it, *escaped(secret)}
    return frozenset(form.encode() for form in forms)


class Redactor:
    """Overwrites secrets with as many `*`, so that lengths and offsets stay true."""

    def __init__(self, values: Iterable[str]) -> None:
        self.has_found = False
        self._forms = frozenset[bytes]().union(*map(secret_forms, values))
        self._longest = max(map(len, self._forms), default=1)
        self._raw = self._held = b""

    def whole(self, data: bytes) -> bytes:
        return self._overwrite(data, data)

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Holds back the end of an unfinished line, whatever is in it.

        Holding back only what starts a secret would let a command guess it byte by byte.
        """
        raw = self._raw + data
        clean = self._overwrite(raw, self._held + data)
        cut = max(len(raw) - self._longest + 1, raw.rfind(b"\n") + 1)
        self._raw, self._held = raw[cut:], clean[cut:]
        yield clean[:cut]

    def end(self) -> bytes:
        return self._held

    def _overwrite(self, raw: bytes, copy: bytes) -> bytes:
        clean = bytearray(copy)
        for form in self._forms:
            at = -1
            while (at := raw.find(form, at + 1)) >= 0:
                clean[at : at + len(form)] = b"*" * len(form)
                self.has_found = True
        return bytes(clean)


class CompressedFilter:
    """Passes compressed bytes on unchanged, once all that they hold is known to be clean."""

    def __init__(self, values: Iterable[str]) -> None:
        self._redactor = Redactor(values)
        self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._held: deque[tuple[bytes, int]] = deque()  # with how much was inflated by then
        self._held_bytes = self._inflated = self._cleared = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields after each piece of work, if only nothing."""
        for piece in self._inflate(data):
            self._inflated += len(piece)
            self._cleared += sum(map(len, self._redactor.feed(piece)))
            if self._redactor.has_found:
                raise UnsafeAnswerError("its compressed answer repeats the credential")
            yield b""
        self._held.append((data, self._inflated))
        self._held_bytes += len(data)
        while self._held and self._held[0][1] <= self._cleared:
            self._held_bytes -= len(clean := self._held.popleft()[0])
            yield clean
        if self._held_bytes > MAX_HELD_BYTES:
            raise UnsafeAnswerError("its compressed answer is broken")

    def end(self) -> bytes:
        return b"".join(data for data, _ in self._held)

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or len(piece) == INFLATED_PIECE_BYTES:
            if self._decoder.eof:  # gzip may have several members.
                self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._decoder.decompress(data, INFLATED_PIECE_BYTES)
            except zlib.error:
                raise UnsafeAnswerError("its compressed answer is broken") from None
            decoder = self._decoder
            data = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
            yield piece


def body_filter(values: list[str], encodings: list[bytes]) -> Redactor | CompressedFilter:
    """`encodings` are the answer's Content-Encoding headers."""
    named = [each.strip() for each in b",".join(encodings).lower().split(b",")]
    applied = [each for each in named if each not in _UNENCODED]
    if not applied or not values:
        return Redactor(values)
    if applied in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
        return CompressedFilter(values)
    raise UnsafeAnswerError("it used an encoding unasked, which could hide the credential")
