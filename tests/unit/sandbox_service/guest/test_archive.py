"""An archive makes a folder what it was, whatever the folder has come to hold."""

import io
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from sandbox_service.guest.checkpoint import archive

NAMES = st.sampled_from(["a", "b", "new\nline", os.fsdecode(b"\xff")])
# Bytes are a file, text is a link's target, and a dictionary is a folder.
LEAVES = st.binary(max_size=20) | st.sampled_from(["a", "nowhere", "."])
FOLDERS = st.dictionaries(
    NAMES, st.recursive(LEAVES, lambda c: st.dictionaries(NAMES, c), max_leaves=6)
)


def make(folder, tree):
    folder.mkdir()
    for name, content in tree.items():
        if isinstance(content, dict):
            make(folder / name, content)
        elif isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            (folder / name).symlink_to(content)


def read(path):
    if path.is_symlink():
        return os.readlink(path)
    return {p.name: read(p) for p in path.iterdir()} if path.is_dir() else path.read_bytes()


@profile(max_examples=60)
@given(saved=FOLDERS, present=FOLDERS)
def test_unpacking_gives_the_folder_that_was_packed(saved, present):
    with tempfile.TemporaryDirectory() as scratch:
        make(folder := Path(scratch, "folder"), saved)
        archive.pack(packed := io.BytesIO(), [str(folder)], 0)
        shutil.rmtree(folder)
        make(folder, present)
        archive.unpack(io.BytesIO(packed.getvalue()))
        assert read(folder) == saved
