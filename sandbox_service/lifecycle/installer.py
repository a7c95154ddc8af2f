"""Installs a spec's packages and toolchains once, in a builder sandbox, and saves the image.

A builder is an ordinary sandbox of the tenant that asked, so the egress gate and the quotas apply
to it. It gets nothing of the spec but the image and the names, so every tenant may use the result.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from sandbox_service.background import BackgroundTasks
from sandbox_service.drivers.base import Driver, ImageInfo
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.claims import SandboxClaim
from sandbox_service.lifecycle.recipes import Recipe, recipes_for
from sandbox_service.lifecycle.sandbox import LiveSandbox
from sandbox_service.settings import SandboxSettings
from workcell._server.auth import OPERATOR_TENANT
from workcell._server.logs import log
from workcell.errors import FailedPreconditionError, NotFoundError, WorkcellError
from workcell.sandbox import v1 as pb

MAX_BUILDS = 4
MAX_BUILDER_CPUS = 2
MAX_OUTPUT_BYTES = 256 * 1024
MAX_REMEMBERED_USES = 10_000

Run = Callable[[pb.ExecRequest], AsyncGenerator[pb.ExecResponse, None]]


class Builder(NamedTuple):
    sandbox: LiveSandbox
    run: Run


class _Build(NamedTuple):
    tenant: str
    task: asyncio.Task[str]


class Installer:
    def __init__(
        self,
        driver: Driver,
        settings: SandboxSettings,
        tasks: BackgroundTasks,
        start_builder: Callable[[SandboxClaim, ImageInfo], Awaitable[Builder]],
    ) -> None:
        self._driver = driver
        self._settings = settings
        self._tasks = tasks
        self._start_builder = start_builder
        self._builds: dict[str, _Build] = {}
        self._slots = asyncio.Semaphore(MAX_BUILDS)
        self._last_use: dict[str, int] = {}  # Oldest first.
        self._clock = count(1)

    async def image_for(self, spec: pb.SandboxSpec, tenant: str) -> ImageInfo:
        self._driver.capabilities.check(spec)
        image = await self._driver.resolve_image(spec.image)
        needed: set[str] = set()
        for recipe in recipes_for(spec, self._settings.conda_channel):
            needed.add(key := recipe.key(image))
            self._note_use(key)
            saved = await self._driver.find_saved_image(key)
            image = replace(image, id=saved or await self._join(recipe, image, tenant, {*needed}))
        return image

    async def _join(self, recipe: Recipe, base: ImageInfo, tenant: str, needed: set[str]) -> str:
        """One build serves all who ask meanwhile, and goes on if they hang up."""
        key = recipe.key(base)
        while True:
            await self._await_turn(recipe, key, tenant)
            if key not in self._builds:
                task = self._tasks.spawn(self._build_once(recipe, base, tenant, needed))
                self._builds[key] = _Build(tenant, task)
                task.add_done_callback(lambda _: self._builds.pop(key))
            build = self._builds[key]
            try:
                return await asyncio.shield(build.task)
            except WorkcellError:
                if build.tenant == tenant:  # Else the other tenant's quotas may be the cause.
                    raise

    async def _await_turn(self, recipe: Recipe, key: str, tenant: str) -> None:
        """A tenant's builds take turns, so that it can neither pass its quota nor take every slot.

        The caller waits, and not the build: other tenants would join that, and be held up too.
        """
        try:
            async with asyncio.timeout(self._settings.install_timeout_seconds):
                while tenant != OPERATOR_TENANT and key not in self._builds:
                    own = [each.task for each in self._builds.values() if each.tenant == tenant]
                    if not own:
                        return
                    await asyncio.wait(own)
        except TimeoutError:
            raise recipe.failure("this tenant's other installs took too long. Try again") from None

    async def _build_once(
        self, recipe: Recipe, base: ImageInfo, tenant: str, needed: set[str]
    ) -> str:
        key, seconds = recipe.key(base), self._settings.install_timeout_seconds
        try:
            # A folder is filled in the project's own image, which has the installer.
            image = await self._driver.installer_image() if recipe.folder else base
            async with asyncio.timeout(seconds), self._slots:
                if not await self._driver.find_saved_image(key):
                    await self._build(recipe, base, image, tenant, needed)
            if saved := await self._driver.find_saved_image(key):
                return saved
            raise recipe.failure("the image was removed as soon as it was saved. Try again")
        except TimeoutError:
            cause = f"it took over {seconds:g} s, which is WORKCELL_INSTALL_TIMEOUT_SECONDS"
            raise recipe.failure(cause) from None
        except NotFoundError:  # The caller never had this sandbox, and may just try again.
            message = f"The sandbox that was installing the {recipe.field} was lost. Try again."
            raise FailedPreconditionError("SANDBOX_FAILED", message) from None

    async def _build(
        self, recipe: Recipe, base: ImageInfo, image: ImageInfo, tenant: str, needed: set[str]
    ) -> None:
        allowed = self._settings.limits_of(tenant)
        if tenant != OPERATOR_TENANT and not allowed.cached_images:
            raise allowed.exceeded("cached_images", f"Leave out the {recipe.field}")
        log.info("installing", field=recipe.field, names=recipe.names, tenant=tenant)
        if recipe.folder:
            image = replace(image, volumes=[recipe.folder])
        claim = SandboxClaim(tenant, "", self._builder_spec(recipe, image))
        sandbox, run = await self._start_builder(claim, image)
        try:
            with sandbox.held():
                ending, output = await self._install(recipe, run)
                # A quick writer can finish, or fail, before the guest has noticed its size.
                size = await self._driver.measure_disk(sandbox.id) or 0
                if size >= claim.spec.limits.disk_bytes:
                    ending.reason = pb.EXIT_REASON_DISK_LIMIT
                if ending.code or ending.reason != pb.EXIT_REASON_EXITED:
                    raise recipe.diagnose(ending, output)
                await self._make_room(tenant, needed)
                key = recipe.key(base)
                await self._driver.save_image(sandbox.id, key, tenant, base, recipe.folder)
        finally:
            removal = sandbox.end()
        await asyncio.wait([removal])  # The tenant may need its slot for the sandbox itself.

    def _builder_spec(self, recipe: Recipe, image: ImageInfo) -> pb.SandboxSpec:
        settings = self._settings
        limits = pb.Limits(
            cpus=min(MAX_BUILDER_CPUS, settings.max_cpus, self._driver.capabilities.cpus),
            disk_bytes=min(settings.install_disk_bytes, settings.max_disk_bytes),
        )
        spec = specs.complete(pb.SandboxSpec(image=image.name, limits=limits), settings)
        spec.run_as_root = spec.writable_root = recipe.folder is None
        return spec

    async def _install(self, recipe: Recipe, run: Run) -> tuple[pb.Exit, str]:
        request = pb.ExecRequest(
            argv=recipe.argv,
            env={"LC_ALL": "C"},
            allowed_hosts=["*"],
            kill_descendants=True,
            max_output_bytes=min(MAX_OUTPUT_BYTES, self._settings.max_output_bytes),
        )
        request.timeout.FromNanoseconds(int(self._settings.max_timeout_seconds * 1e9))
        async with aclosing(run(request)) as stream:
            replies = [reply async for reply in stream]
        output = b"".join(reply.stdout + reply.stderr for reply in replies)
        return replies[-1].exit, output.decode(errors="replace")

    async def _make_room(self, tenant: str, needed: set[str]) -> None:
        """For one more image, by removing those that the tenant has used least recently."""
        if tenant == OPERATOR_TENANT:
            return
        allowed = self._settings.limits_of(tenant)
        owned = await self._driver.list_saved_images(tenant)
        spare = [key for key in owned if key not in needed]
        spare.sort(key=lambda key: self._last_use.get(key, 0))
        while len(owned) >= allowed.cached_images:
            if not spare:
                raise allowed.exceeded("cached_images", "Delete a sandbox that uses one")
            await self._driver.remove_saved_image(spare.pop(0))
            owned = await self._driver.list_saved_images(tenant)

    def _note_use(self, key: str) -> None:
        self._last_use.pop(key, None)
        self._last_use[key] = next(self._clock)
        if len(self._last_use) > MAX_REMEMBERED_USES:
            del self._last_use[next(iter(self._last_use))]
