"""What counts as a download, and what is kept from a sandbox. Nothing here connects."""

import gzip

import h11
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.egress import downloads
from sandbox_service.egress.gate import read_authorities
from sandbox_service.egress.redaction import Redactor, UnsafeAnswerError, body_filter
from workcell.errors import ConfigurationError

GIT = ("/r.git/git-upload-pack", "application/x-git-upload-pack-request")
LFS = ("/r.git/info/lfs/objects/batch", "application/vnd.git-lfs+json; charset=utf-8")
NPM = ("/-/npm/v1/security/advisories/bulk", "application/json")
COMPOSER = ("/api/security-advisories/", "application/x-www-form-urlencoded")
WANT = b"0032want " + b"a" * 40 + b"\n00000009done\n"
SECRET = b"tok-abab-abab"


def objection(method, target, body=b"", **headers):
    named = {"host": "h", "content-length": str(len(body))} | {
        name.replace("_", "-"): value for name, value in headers.items()
    }
    request = h11.Request(method=method, target=target, headers=list(named.items()))
    return downloads.head_objection(request) or (
        downloads.body_objection(request, body) if method == "POST" else None
    )


@pytest.mark.parametrize(
    ("endpoint", "body", "is_download"),
    [
        (GIT, WANT, True),
        (GIT, b"0014command=ls-refs\n0000", True),
        (GIT, b"0011command=fetch0001" + WANT, True),
        (GIT, b"0000", True),
        (GIT, WANT + b"PACK\0\0\0\2", False),
        (GIT, b"0011command=push\n0000", False),
        ((GIT[0], "text/plain"), WANT, False),
        (("/upload?to=/git-upload-pack", GIT[1]), WANT, False),
        (("/upload;/git-upload-pack", GIT[1]), WANT, False),
        (("/upload%3F/git-upload-pack", GIT[1]), WANT, False),
        (("/r.git/git-receive-pack", GIT[1]), WANT, False),
        (LFS, b'{"operation": "download", "objects": []}', True),
        (LFS, b'{"operation": "upload", "objects": []}', False),
        (LFS, b'{"operation": "upload", "operation": "download"}', False),
        (LFS, b'{"operation": "download", "Operation": "upload"}', False),
        (LFS, b"[" * 100_000, False),
        (NPM, b'{"left-pad": ["1.0.0"]}', True),
        (NPM, b'{"_method": "PUT"}', False),
        (("/-/npm/v1/tokens", NPM[1]), b"{}", False),
        (COMPOSER, b"packages%5B0%5D=a%2Fb", True),
        (COMPOSER, b"packages%5B0%5D=a%2Fb&_method=PUT", False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_post_is_judged_by_its_path_type_and_body(endpoint, body, is_download):
    path, kind = endpoint
    packed = gzip.compress(body)
    assert (objection("POST", path, body, content_type=kind) is None) == is_download
    assert (not objection("POST", path, packed, content_type=kind, content_encoding="gzip")) == (
        is_download
    )


def test_a_compressed_body_is_bounded_and_hides_no_second_one():
    headers = {"content_type": GIT[1], "content_encoding": "gzip"}
    assert "4 MiB" in objection("POST", GIT[0], gzip.compress(WANT * 100_000), **headers)
    assert objection("POST", GIT[0], gzip.compress(WANT) + gzip.compress(b"PACK"), **headers)


def test_a_get_is_a_download_unless_it_asks_for_something_else():
    for target in ("/", "/@scope%2fname", "/r/info/refs?service=git-upload-pack", "/?method=get"):
        assert objection("GET", target) is None
    for target in ("/r/info/refs?service=git-receive-pack", "/?_method=PUT", "/?a&%255Fmethod=PUT"):
        assert objection("GET", target)
    assert objection("get", "/")


@given(st.sampled_from([GIT, LFS, NPM, COMPOSER]), st.binary(), st.sampled_from(["gzip", "br", ""]))
def test_any_body_gets_a_verdict(endpoint, body, encoding):
    headers = {"content_type": endpoint[1]} | ({"content_encoding": encoding} if encoding else {})
    assert objection("POST", endpoint[0], b"\xff" + body, **headers)


def passed(screen, data, size):
    for at in range(0, len(data), size):
        yield from screen.feed(data[at : at + size])
    yield screen.end()


texts = st.lists(st.sampled_from([SECRET, SECRET[:7], b"-abab", b"\n", b"x"])).map(b"".join)


@given(texts, st.integers(1, 30))
def test_a_secret_is_overwritten_however_the_answer_is_split(text, size):
    clean = b"".join(passed(Redactor([f"Bearer {SECRET.decode()}"]), text, size))
    assert clean == text.replace(SECRET, b"*" * len(SECRET))


@given(texts, texts, st.integers(1, 30))
def test_a_compressed_answer_passes_unchanged_only_if_it_is_clean(first, second, size):
    packed = gzip.compress(first) + gzip.compress(second)
    pieces = passed(body_filter([SECRET.decode()], [b"gzip"]), packed, size)
    if SECRET in first + second:
        with pytest.raises(UnsafeAnswerError):
            list(pieces)
    else:
        assert b"".join(pieces) == packed


def test_an_encoding_that_cannot_be_screened_is_refused():
    with pytest.raises(UnsafeAnswerError):
        body_filter([SECRET.decode()], [b"br"])


def test_only_certificates_are_taken_from_the_operators_file(tmp_path):
    first, second, path = trustme.CA(), trustme.CA(), tmp_path / "ca.pem"
    parts = [first.cert_pem.bytes(), first.private_key_pem.bytes(), second.cert_pem.bytes()]
    path.write_bytes(b"\xef\xbb\xbf" + "# Société\n".encode().join(parts).replace(b"\n", b"\r\n\n"))
    assert read_authorities(path).encode() == parts[0] + parts[2]


@pytest.mark.parametrize(
    "content",
    [None, b"", b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----", bytes(2 << 20)],
    ids=["missing", "empty", "broken", "large"],
)
def test_a_bad_file_of_authorities_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "ca.pem").write_bytes(content)
    with pytest.raises(ConfigurationError, match=r"WORKCELL_SANDBOX_CA.*ca\.pem"):
        read_authorities(tmp_path / "ca.pem")
