"""Learns what an image holds by running it in a pod, so only the nodes need to reach a registry."""

import asyncio
import re
import time
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import BaseModel, StringConstraints, ValidationError

from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import IMAGE_NAME, ImageInfo, writable_folders
from sandbox_service.drivers.kubernetes.api import ApiServer
from sandbox_service.drivers.kubernetes.failures import unknown_image
from sandbox_service.drivers.kubernetes.jobs import Jobs
from sandbox_service.drivers.kubernetes.manifests import IMAGE_USER, Manifests, program
from sandbox_service.drivers.kubernetes.pod import GUEST, Pod
from sandbox_service.drivers.kubernetes.streams import ExecError, output_of
from sandbox_service.guest import layout
from sandbox_service.guest.accounts import SANDBOX_USER, Account
from sandbox_service.guest.pod.seed import Plan
from workcell._server.workdir import DEFAULT_WORKDIR, is_within, workdir_of
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

# After this long, a use of a name has it looked up again, in the background.
FRESH_SECONDS = 300
MAX_REMEMBERED = 1000
MAX_PROBES = 4
PROBE_SECONDS = 120
# How the kubelet refuses an image whose USER is a name. Nothing else reveals that name.
_NAMED_USER = re.compile(r"non-numeric user \(([^)]+)\)")
# containerd makes up such a repository for an image that is loaded from a file, and can't run it.
_IMPORTED = re.compile(r"(^|/)import-\d{4}-\d\d-\d\d@")

_Path = Annotated[str, StringConstraints(pattern=r"^(/[^/\x00]+)*$")]


class _Facts(BaseModel):
    """What guest/pod/probe.py prints. The image could have forged it."""

    env: dict[str, str]
    workdir: _Path
    volumes: list[_Path]
    user: str
    account: Account | None
    home: _Path
    home_bytes: int


@dataclass(frozen=True)
class ProbedImage:
    info: ImageInfo
    reference: str  # By digest, if the nodes can pull it so.
    facts: _Facts
    time: float

    def home(self, spec: pb.SandboxSpec) -> str:
        """The image's own where the user can have that, or else one with a copy of it."""
        facts = self.facts
        is_usable = facts.account and facts.home and not is_within(facts.home, workdir_of(spec))
        fits = facts.home_bytes <= layout.MAX_COPIED_HOME_BYTES
        return facts.home if is_usable and fits else layout.HOME

    def plan(self, spec: pb.SandboxSpec, *, is_resumed: bool) -> Plan:
        home, workdir, info = self.home(spec), workdir_of(spec), self.info
        return Plan(
            account=(self.facts.account or SANDBOX_USER)._replace(home=home),
            is_stand_in=not self.facts.account,
            image_home="" if home == self.facts.home else self.facts.home,
            workdir=workdir,
            needs_whole_workdir=workdir in (DEFAULT_WORKDIR, info.workdir, *info.volumes),
            folders=sorted(writable_folders(info, spec, home)),
            is_resumed=is_resumed,
        )


class Images:
    def __init__(
        self, api: ApiServer, jobs: Jobs, manifests: Manifests, tasks: BackgroundTasks
    ) -> None:
        self._api = api
        self._jobs = jobs
        self._manifests = manifests
        self._tasks = tasks
        self._known: dict[str, ProbedImage] = {}  # By name, the least recently probed first.
        self._probes: dict[str, asyncio.Task[ProbedImage]] = {}
        self._slots = asyncio.Semaphore(MAX_PROBES)

    async def by_name(self, name: str) -> ProbedImage:
        if not IMAGE_NAME.fullmatch(name):
            raise unknown_image(repr(name[:100]), "that is not an image's name")
        known = self._known.get(name)
        if known and time.monotonic() < known.time + FRESH_SECONDS:
            return known
        if name not in self._probes:
            self._probes[name] = self._tasks.spawn(self._remember(name))
            self._probes[name].add_done_callback(lambda _: self._probes.pop(name))
        return known or await asyncio.shield(self._probes[name])

    async def by_content(self, image: ImageInfo) -> ProbedImage | None:
        if known := next((p for p in self._known.values() if p.info.id == image.id), None):
            return known
        try:
            found = await self.by_name(_reference(image.name, image.id))
        except InvalidArgumentError:
            return None
        return found if found.info.id == image.id else None

    def forget(self, image: ProbedImage) -> None:
        self._known = {name: p for name, p in self._known.items() if p.info.id != image.info.id}

    async def _remember(self, name: str) -> ProbedImage:
        if stale := self._known.get(name):  # Should this fail, it serves for another while.
            self._known[name] = replace(stale, time=time.monotonic())
        async with self._slots:
            found = await self._probe(name, SANDBOX_USER)
            account = found.facts.account
            if account and account.uid != SANDBOX_USER.uid:  # Only it may see all of its home.
                found = await self._probe(name, account)
        self._known.pop(name, None)
        self._known[name] = found
        if len(self._known) > MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        return found

    async def _probe(self, name: str, account: Account) -> ProbedImage:
        await self._api.create("configmaps", self._manifests.sources)
        async with self._jobs.temporary(self._manifests.probe(name, account)) as job:
            pod = await self._jobs.wait(job, _has_settled)
            container, user = IMAGE_USER, ""
            if not pod.runs(IMAGE_USER):
                named = _NAMED_USER.search(pod.state(IMAGE_USER, "waiting").get("message", ""))
                container, user = GUEST, named[1] if named else "0"
            try:
                argv = program("probe", "main", user)
                output = await output_of(self._api, pod.name, container, argv, PROBE_SECONDS)
                facts = _Facts.model_validate_json(output)
            except (ExecError, ValidationError) as error:
                cause = ascii(str(error)[:200])
                message = f"The image {name} can't be examined: {cause}. Choose another."
                raise InvalidArgumentError("IMAGE_UNUSABLE", message) from None
        image_id = pod.image_id(GUEST)
        info = ImageInfo(name, image_id, facts.env, facts.volumes, facts.user, facts.workdir)
        return ProbedImage(info, _reference(name, image_id), facts, time.monotonic())


def _has_settled(pod: Pod) -> bool:
    is_refused = pod.state(IMAGE_USER, "waiting").get("reason") == "CreateContainerConfigError"
    return pod.runs(GUEST) and (is_refused or pod.runs(IMAGE_USER))


def _reference(name: str, image_id: str) -> str:
    return image_id if "@" in image_id and not _IMPORTED.search(image_id) else name
