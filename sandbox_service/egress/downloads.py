"""Which HTTP requests only download. Nothing here makes a connection.

Each `..._objection` gives the reason why a request is no download, or None.
"""

import json
import re
import zlib
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

import h11

# Of a POST that only reads, both as sent and decompressed: some 80,000 refs of a git fetch.
MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_SHOWN_METHOD_BYTES = 20
# More rounds of percent-decoding than a chain of proxies and a server would make.
_DECODING_ROUNDS = 4

# Servers and frameworks take these in place of the request's own method, path or host.
_OVERRIDE = re.compile(
    rb"x-(http-)?method(-override)?|x-(original|rewrite|forwarded)-(method|ur[il]|host|prefix)"
    rb"|x-host|forwarded"
)
_METHOD_PARAMETER = re.compile(
    rb"(^|[&;])[ +]*([_.]method|[_$]?httpmethod|(x-)?(http-)?method-override|x-http-method)[=\[]"
)
# Every server must read the path alike: no query, `;`, `\`, dot segment or escaped delimiter.
_PLAIN_PATH = re.compile(rb"(/(?!\.+(/|$))([\w.~@+=,:!$()-]|%20|%40|%[89a-fA-F][0-9a-fA-F])+)+/?")
_PACKET_LENGTH = re.compile(rb"[0-9a-f]{4}")
_FETCH_START = re.compile(
    rb"0000$|....(want |command=(ls-refs|fetch|object-info|bundle-uri)\n?[0-9a-f]{4})"
)
_PACKET_TEXT = re.compile(rb"[^\0-\x1f]*\n?")
_LFS_FIELDS = {"operation", "transfers", "ref", "objects", "hash_algo"}
_PACKAGE_FORM = re.compile(rb"packages(%5B|\[)\d*(%5D|\])=[\w.%/-]+")


def has_body(request: h11.Request) -> bool:
    return any(
        name == b"transfer-encoding" or (name == b"content-length" and int(value))
        for name, value in request.headers
    )


def folded(header: bytes) -> bytes:
    """CGI and its successors read `_` as `-`."""
    return header.lower().replace(b"_", b"-")


def is_override(header: bytes) -> bool:
    return bool(_OVERRIDE.fullmatch(folded(header)))


def head_objection(request: h11.Request) -> str | None:
    """A POST that passes must pass `body_objection` too."""
    method = request.method[:MAX_SHOWN_METHOD_BYTES].decode()
    if request.method not in (b"GET", b"HEAD", b"POST"):
        return f"{method} is not a download"
    if any(name == b"upgrade" for name, _ in request.headers):
        return "a request to switch protocols is not a download"
    query = request.target.partition(b"?")[2]
    for _ in range(_DECODING_ROUNDS):
        query = unquote_to_bytes(query).lower()
    if b"receive-pack" in query or request.target.endswith(b"/git-receive-pack"):
        return "git push is not a download"
    if _METHOD_PARAMETER.search(query) or any(is_override(name) for name, _ in request.headers):
        return "the request overrides its method, path or host"
    if request.method == b"POST":
        return None if _body_check(request) else "this POST is not a known read-only one"
    return f"a {method} with a body is not a download" if has_body(request) else None


def body_objection(request: h11.Request, body: bytes) -> str | None:
    encodings = [value.lower() for name, value in request.headers if name == b"content-encoding"]
    check = _body_check(request)
    try:
        if encodings in ([b"gzip"], [b"x-gzip"]) and len(body) <= MAX_BODY_BYTES:
            decoder = zlib.decompressobj(zlib.MAX_WBITS | 16)
            body = decoder.decompress(body, MAX_BODY_BYTES + 1)
            if decoder.eof and not decoder.unused_data:
                encodings = []
        if len(body) > MAX_BODY_BYTES:
            return f"a read-only POST has at most {MAX_BODY_BYTES >> 20} MiB"
        if check and not encodings and check(body):
            return None
    except (zlib.error, ValueError, RecursionError):
        pass
    return "this POST's body asks for something other than a download"


def _is_git_fetch(body: bytes) -> bool:
    """Whole pkt-lines of text. A pack, which is how git sends objects, is not that."""
    at = 0
    while at < len(body):
        if not _PACKET_LENGTH.match(body, at):
            return False
        end = at + max(4, int(body[at : at + 4], 16))
        if end > len(body) or not _PACKET_TEXT.fullmatch(body, at + 4, end):
            return False
        at = end
    return bool(_FETCH_START.match(body))


def _is_lfs_download(body: bytes) -> bool:
    """Parsers differ over repeated keys, and Go's ignores case, so neither may occur."""
    fields = json.loads(body, object_pairs_hook=tuple)
    if not isinstance(fields, tuple):
        return False
    named = dict(fields)
    is_plain = len(named) == len(fields) and named.keys() <= _LFS_FIELDS
    return is_plain and named.get("operation") == "download"


def _is_npm_audit(body: bytes) -> bool:
    """The keys are packages' names, which never start with `_`, or fields of a lock file."""
    fields = json.loads(body)
    return isinstance(fields, dict) and "_method" not in fields


def _is_composer_audit(body: bytes) -> bool:
    return all(map(_PACKAGE_FORM.fullmatch, body.split(b"&")))


# The end of the path, the media type, and the check of the body.
_READ_ONLY_POSTS: list[tuple[bytes, bytes, Callable[[bytes], bool]]] = [
    (b"/git-upload-pack", b"application/x-git-upload-pack-request", _is_git_fetch),
    (b"/objects/batch", b"application/vnd.git-lfs+json", _is_lfs_download),
    (b"/-/npm/v1/security/advisories/bulk", b"application/json", _is_npm_audit),
    (b"/-/npm/v1/security/audits/quick", b"application/json", _is_npm_audit),
    (b"/-/npm/v1/security/audits", b"application/json", _is_npm_audit),
    (b"/api/security-advisories/", b"application/x-www-form-urlencoded", _is_composer_audit),
]


def _body_check(request: h11.Request) -> Callable[[bytes], bool] | None:
    types = [
        value.partition(b";")[0].strip().lower()
        for name, value in request.headers
        if name == b"content-type"
    ]
    for ending, media_type, check in _READ_ONLY_POSTS:
        if request.target.endswith(ending) and types == [media_type]:
            return check if _PLAIN_PATH.fullmatch(request.target) else None
    return None
