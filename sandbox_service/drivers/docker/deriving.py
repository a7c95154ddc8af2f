"""Makes the image that sandboxes run, from the one that their spec names.

A new volume takes its owner and its files from the image's folder, so the derived image has the
sandbox's writable folders, owned by its user. It also has that user's account and home.
Archives are only read and repacked: nothing of an image is unpacked on this machine.
"""

import copy
import io
import posixpath
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from docker.errors import NotFound

from sandbox_service.drivers.base import ImageInfo
from sandbox_service.drivers.docker import overlays, podman
from sandbox_service.drivers.docker.engine import SANDBOX_LABEL, Engine
from sandbox_service.drivers.docker.private_files import is_credential, is_open, readable
from sandbox_service.guest import accounts, layout
from sandbox_service.guest.accounts import SANDBOX_USER, Account
from workcell._server.workdir import DEFAULT_WORKDIR, is_within
from workcell.errors import InvalidArgumentError

# Raise it when the layer changes, so that no older derived image is taken for a current one.
VERSION = 7
USER_ID = SANDBOX_USER.uid
USER_LABEL, UID_LABEL, HOME_LABEL = "workcell.user", "workcell.uid", "workcell.home"
OWN_WORKDIR_LABEL = "workcell.own-workdir"
_VAR_TMP = "/var/tmp"


class Variant(NamedTuple):
    """The parts of a spec that the derived image depends on."""

    run_as_root: bool
    writable_root: bool
    workdir: str


@contextmanager
def editable(engine: Engine, image: ImageInfo) -> Iterator[Any]:
    """A container that never starts, to copy files into and then commit. It blocks.

    A commit leaves volumes out. With a tmpfs at their paths the engine makes none, and copies to
    and from the image's own folders.
    """
    api = engine.slow_api
    host = api.create_host_config(tmpfs=dict.fromkeys(image.volumes, ""))
    container = api.create_container(
        image.id, ["sh"], labels=engine.labels, use_config_proxy=False, host_config=host
    )
    try:
        yield container
    finally:
        api.remove_container(container, v=True, force=True)


def commit(engine: Engine, container: Any, name: str, labels: dict[str, str]) -> None:
    """The image must not pass for one of this instance's containers, so it loses their labels."""
    config = {"Labels": dict.fromkeys([*engine.labels, SANDBOX_LABEL], "") | labels}
    engine.slow_api.commit(container, *name.split(":"), pause=False, conf=config)


def derive(engine: Engine, image: ImageInfo, variant: Variant, name: str, scratch: Path) -> None:
    """It blocks. The new image's labels say which user and home its sandboxes have.

    `scratch` is a folder on a disk: the archives may take gigabytes, and /tmp may be memory.
    """
    with editable(engine, image) as container, tempfile.TemporaryFile(dir=scratch) as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            labels = _Layer(engine, container, archive, image, variant, scratch).fill()
        file.seek(0)
        engine.slow_api.put_archive(container, "/", file)
        commit(engine, container, name, labels)


class _Layer:
    def __init__(
        self,
        engine: Engine,
        container: Any,
        archive: tarfile.TarFile,
        image: ImageInfo,
        variant: Variant,
        scratch: Path,
    ) -> None:
        self._api = engine.slow_api
        self._is_podman = engine.is_podman
        self._container = container
        self._archive = archive
        self._image = image
        self._variant = variant
        self._scratch = scratch
        self._opened_home: str | None = None
        self._passwd, self._group = map(self._read_text, accounts.FILES)
        # Who `docker run` would run as, and who the sandbox runs as.
        asked = "0" if variant.run_as_root else image.user or "0"
        self._owner = owner = accounts.find_account(asked, self._passwd, self._group)
        is_usable = owner and (variant.run_as_root or (owner.name and owner.uid))
        self._user = owner if owner and is_usable else SANDBOX_USER
        # With no group in it, the engine adds those that the user is a member of.
        self._docker_user = asked if is_usable else f"{USER_ID}:{USER_ID}"

    def fill(self) -> dict[str, str]:
        workdir, is_stand_in = self._variant.workdir, self._user is not self._owner
        home = self._add_home()
        # The image's user could write to its volumes, so whoever stands in for it can too.
        volumes = {*self._image.volumes} - {*layout.WRITABLE} if is_stand_in else set()
        for path in sorted({workdir, *volumes}):
            self._take_over(path)
        for path in (layout.HOME, layout.STATE, "/tmp"):
            self._add_folder(path, 0o1777 if path == "/tmp" else 0o755)
        if self._is_podman:
            for folder, link in podman.LINKS.items():
                self._add_link(link, folder)
        else:
            self._link_var_tmp(home)
        self._add_account(home)
        self._add_text(layout.PROFILE, layout.PROFILE_TEXT)
        if not self._variant.writable_root:
            self._add_skeleton({workdir, home, *layout.WRITABLE, *self._image.volumes})
        return {
            USER_LABEL: self._docker_user,
            UID_LABEL: str(self._user.uid),
            HOME_LABEL: home,
            OWN_WORKDIR_LABEL: str(workdir != DEFAULT_WORKDIR),
        }

    def _link_var_tmp(self, home: str) -> None:
        """Programs count on writing there too, and one more volume would slow every start."""
        mounted = (self._variant.workdir, home, *self._image.volumes)
        if self._variant.writable_root or any(
            is_within(path, _VAR_TMP) or is_within(_VAR_TMP, path) for path in mounted
        ):
            return
        with self._copy_out(_VAR_TMP) as (_, members):
            if len(members) == 1 and members[0].isdir():
                self._add_link(_VAR_TMP, "/tmp")

    def _add_skeleton(self, folders: set[str]) -> None:
        """It comes last and names every level, so that no link of the image's is on its paths."""
        parent = posixpath.dirname(overlays.SKELETON)
        for path in (parent, overlays.SKELETON, *overlays.skeleton_folders(folders)):
            self._add_folder(path)
        closed = tarfile.TarInfo(overlays.ROOTS_FOLDER[1:])
        closed.type, closed.mode = tarfile.DIRTYPE, 0o700
        self._archive.addfile(closed)

    def _take_over(self, path: str) -> None:
        """What the image has in this folder becomes the sandbox user's."""
        with self._copy_out(path) as (source, members):
            if members and members[0].isdir():
                for member in self._to_take_over(path, members):
                    if member.uid != self._user.uid:
                        self._add_copy(source, member, posixpath.dirname(path))
            elif members and path == self._variant.workdir != DEFAULT_WORKDIR:
                raise InvalidArgumentError(
                    "BAD_WORKDIR",
                    f"{path} is a link or a file in {self._image.name}. Give a folder's real path.",
                )
            elif not members or path == DEFAULT_WORKDIR:
                self._add_folder(path)

    def _to_take_over(self, path: str, members: list[tarfile.TarInfo]) -> list[tarfile.TarInfo]:
        """A caller may name any folder, so only those that the image names lose their privacy."""
        image, home = self._image, self._opened_home
        is_named = path in (DEFAULT_WORKDIR, image.workdir, *image.volumes)
        if self._variant.run_as_root or (is_named and not (home and is_within(home, path))):
            return members
        self._apply_home_modes(path, members)
        if kept := readable(members, self._user.uid):
            return kept
        if path != self._variant.workdir:
            return []
        raise InvalidArgumentError(
            "BAD_WORKDIR",
            f"{path} is private to another user in {image.name}. Make it the image's WORKDIR, or "
            "let everyone read it.",
        )

    def _apply_home_modes(self, path: str, members: list[tarfile.TarInfo]) -> list[tarfile.TarInfo]:
        """Opens a closed home, and closes the credentials in it. Gives the members that changed."""
        home, changed = self._opened_home, []
        for member in members if home else []:
            whole = posixpath.join(posixpath.dirname(path), member.name)
            if whole == home:
                member.mode |= 0o055
            elif whole.startswith(f"{home}/") and is_credential(whole.removeprefix(f"{home}/")):
                member.mode, member.uid = member.mode & ~0o077, 0
            else:
                continue
            changed.append(member)
        return changed

    def _add_home(self) -> str:
        """Gives HOME: the image's own where the user can have that, or else a copy of it."""
        if not (owner := self._owner):
            return layout.HOME
        home = posixpath.normpath(self._image.env.get("HOME") or owner.home)
        if not home.startswith("/") or not home.strip("/") or home in layout.WRITABLE:
            return layout.HOME
        with self._copy_out(home) as (source, members):
            if not (members and members[0].isdir() and members[0].uid == owner.uid):
                return layout.HOME
            is_own = self._user is owner
            fits = self._variant.writable_root or _size(members) <= layout.MAX_COPIED_HOME_BYTES
            if is_own and fits and not is_within(home, self._variant.workdir):
                return home
            if not is_own and not is_open(members[0]):  # Its profile and PATH name files in there.
                self._opened_home = home
                for member in self._apply_home_modes(home, members):
                    self._add_copy(source, member, posixpath.dirname(home), owner=owner)
            self._copy_home(home, source, (members if is_own else readable(members, USER_ID))[1:])
        return layout.HOME

    def _copy_home(self, home: str, source: Any, members: list[tarfile.TarInfo]) -> None:
        """The smallest entries are copied, and the others become links to the image's."""
        entries = defaultdict(list)
        for member in members:
            entries[member.name.split("/")[1]].append(member)
        room = layout.MAX_COPIED_HOME_BYTES
        for name, entry in sorted(entries.items(), key=lambda item: _size(item[1])):
            is_copied = _size(entry) <= room and not is_within(
                self._variant.workdir, f"{home}/{name}"
            )
            room -= _size(entry) * is_copied
            if not is_copied and name in layout.HOME_CACHES:
                continue
            for member in entry if is_copied else entry[:1]:
                path = member.name.partition("/")[2]
                if is_copied and (member.isreg() or member.isdir()):
                    self._add_copy(source, member, layout.HOME, path)
                else:
                    self._add_link(f"{layout.HOME}/{path}", f"{home}/{path}")

    def _add_account(self, home: str) -> None:
        is_new = self._user is SANDBOX_USER or not self._user.name
        user = self._user._replace(home=home)
        texts = accounts.with_account(self._passwd, self._group, user, is_new=is_new)
        for path, text in zip(accounts.FILES, texts, strict=True):
            self._add_text(path, text)

    def _add_copy(
        self,
        source: Any,
        member: tarfile.TarInfo,
        folder: str,
        name: str = "",
        owner: Account | None = None,
    ) -> None:
        owner = owner or self._user
        owned = copy.copy(member)
        owned.name = posixpath.join(folder[1:], name or member.name)
        if member.islnk():
            owned.linkname = posixpath.join(folder[1:], member.linkname)
        owned.uid, owned.gid, owned.mode = owner.uid, owner.gid, member.mode & 0o1777
        owned.uname, owned.gname, owned.pax_headers = "", "", {}
        self._archive.addfile(owned, source.extractfile(member) if member.isreg() else None)

    def _add_folder(self, path: str, mode: int = 0o755) -> None:
        folder = tarfile.TarInfo(path[1:])
        folder.type, folder.mode = tarfile.DIRTYPE, mode
        folder.uid, folder.gid = self._user.uid, self._user.gid
        self._archive.addfile(folder)

    def _add_link(self, path: str, target: str) -> None:
        link = tarfile.TarInfo(path[1:])
        link.type, link.linkname = tarfile.SYMTYPE, target
        self._archive.addfile(link)

    def _add_text(self, path: str, text: str) -> None:
        member = tarfile.TarInfo(path[1:])
        member.size = len(content := text.encode(errors="surrogateescape"))
        self._archive.addfile(member, io.BytesIO(content))

    def _read_text(self, path: str) -> str:
        with self._copy_out(path) as (source, members):
            if not (members and members[0].isreg()):
                return ""
            content: bytes = source.extractfile(members[0]).read(accounts.MAX_FILE_BYTES)
        return content.decode(errors="surrogateescape")

    @contextmanager
    def _copy_out(self, path: str) -> Iterator[tuple[Any, list[tarfile.TarInfo]]]:
        """The members' names start with the path's last part. There are none if it is missing."""
        try:
            chunks, _ = self._api.get_archive(self._container, path)
        except NotFound:
            chunks = None
        if chunks is None:
            yield None, []
            return
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            file.writelines(chunks)
            file.seek(0)
            with tarfile.open(fileobj=file) as source:
                yield source, source.getmembers()


def _size(members: list[tarfile.TarInfo]) -> int:
    return sum(max(member.size, 4096) for member in members)
