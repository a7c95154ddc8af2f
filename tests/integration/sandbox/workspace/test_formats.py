"""A change keeps a file's encoding, byte-order mark, line ends and permissions, or is refused."""

import pytest

from tests.support.workspace import refused

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


async def test_a_rewrite_keeps_the_line_ends(files):
    for before, text, after in [
        (b"a\r\nb\r\n", b"a\nnew\n", b"a\r\nnew\r\n"),
        (b"a\r\nb\nc\r\n", b"new\nb\nc\nlast", b"new\r\nb\nc\r\nlast"),
        (b"a\rb\r", b"a\nc\n", b"a\rc\r"),
        (b"a\rb\n", b"a\rb\nc\n", b"a\rb\nc\n"),
        (b"a\n", b"typed\r\n", b"typed\r\n"),
        (b"caf\xe9\r\n", b"tea\n", b"tea\r\n"),
        (b"\x89\0\r\n", "é\n".encode(), "é\n".encode()),
    ]:
        await files.write("f", before)
        await files.write("f", text, keep_format=True)
        assert await files.read("f") == after, before
    await files.write("f", b"\xef\xbb\xbfa\r\n")
    await files.write("f", b"exact\n")
    assert await files.read("f") == b"exact\n"


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_a_byte_order_mark_names_the_encoding_that_is_kept(files, encoding):
    await files.write("f", "\ufeffcafé\r\nend\r\n".encode(encoding))

    edited = await files.edit("f", "é\nend", "é\nSchließen 😀")
    assert await files.read("f") == "\ufeffcafé\r\nSchließen 😀\r\n".encode(encoding)
    assert "-end\n+Schließen 😀\n" in edited.diff

    written = await files.write("f", "€\n".encode(), keep_format=True)
    assert await files.read("f") == "\ufeff€\r\n".encode(encoding)
    assert written.kept_format.endswith("byte-order mark, CRLF line ends")


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("close\ncafé\n".encode("cp1252"), "line 2 has the byte 0xE9"),
        ("close 閉じる\n".encode("shift_jis"), "not UTF-8"),
        (b"#!/bin/python\n# -*- coding: latin-1 -*-\nclose\n", "declares the encoding latin-1"),
        (b'<?xml version="1.0" encoding="windows-1252"?>close', "windows-1252"),
    ],
)
async def test_another_encoding_takes_only_ascii(files, before, cause):
    await files.write("f", before)
    rewritten = before.decode(errors="replace").replace("close", "Schließen").encode()
    for change in (
        lambda: files.edit("f", "close", "Schließen"),
        lambda: files.edit("f", "caf\ufffd", "tea"),
        lambda: files.edit("f", "café", "tea", dry_run=True),
        lambda: files.write("f", rewritten, keep_format=True),
    ):
        with refused("FAILED_PRECONDITION", "FILE_ENCODING", cause):
            await change()
    await files.edit("f", "close", "shut")
    assert await files.read("f") == before.replace(b"close", b"shut")


async def test_damaged_utf_16_is_left_alone(files):
    await files.write("f", "text".encode("utf-16") + b"\0")
    with refused("FAILED_PRECONDITION", "FILE_ENCODING", "damaged at byte 10"):
        await files.edit("f", "text", "new")


async def test_a_read_only_file_is_not_replaced(files):
    await files.sh("echo old > f; chmod 444 f; ln -s f link")
    for change in (
        lambda: files.write("f", b"new"),
        lambda: files.write("link", b"new", mode=0o644),
        lambda: files.edit("f", "old", "new"),
        lambda: files.edit("f", "old", "new", dry_run=True),
    ):
        with refused("PERMISSION_DENIED", "FILE_ACCESS"):
            await change()
    assert await files.sh("cat f; ls -A") == "old\nf\nlink\n"
