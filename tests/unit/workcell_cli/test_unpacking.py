import io
import tarfile

import pytest

from workcell.errors import InvalidArgumentError
from workcell_cli.unpacking import unpack


def archive(*members):
    """Each member is a name, and optionally a type and a link's target."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for name, *rest in members:
            member = tarfile.TarInfo(name)
            member.mode = 0o6755
            if rest:
                member.type, member.linkname = rest
            else:
                member.size = 3
            tar.addfile(member, None if rest else io.BytesIO(b"new"))
    return io.BytesIO(packed.getvalue())


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "file").write_text("old")
    yield folder
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


def test_nothing_is_written_outside_the_folder(tmp_path, outside):
    for number, members in enumerate(
        [
            [("../outside/file",)],
            [(f"{outside}/file",)],
            [("link", tarfile.SYMTYPE, str(outside)), ("link/file",)],
            [("hard", tarfile.LNKTYPE, f"{outside}/file")],
            [(".", tarfile.SYMTYPE, str(outside))],
        ]
    ):
        with pytest.raises(InvalidArgumentError):
            unpack(archive(*members), tmp_path / str(number))


def test_a_link_from_an_earlier_copy_is_replaced_and_not_followed(tmp_path, outside):
    unpack(archive(("a", tarfile.SYMTYPE, f"{outside}/file")), target := tmp_path / "target")
    members = ("a",), ("b", tarfile.LNKTYPE, "a"), ("pipe", tarfile.FIFOTYPE, "")

    assert unpack(archive(*members), target) == ["pipe"]
    assert [path.read_text() for path in target.iterdir()] == ["new", "new"]
    assert not (target / "a").stat().st_mode & 0o7000


def test_hard_links_take_no_more_room_than_in_the_sandbox(tmp_path):
    unpack(archive(("./a",), *((f"./{n}", tarfile.LNKTYPE, "./a") for n in range(9))), tmp_path)
    assert [path.stat().st_nlink for path in tmp_path.iterdir()] == [10] * 10
