"""The RPCs that list the models, and change the default ones."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from agent_service.interruptions import StoreUnavailableError
from agent_service.model.listing import describe_defaults, describe_models
from agent_service.model.stack import Models
from agent_service.request_rules import check_id, require
from agent_service.settings.model import ModelChoice
from agent_service.store.model_choice import StoredModelChoice
from workcell._server.auth import Caller
from workcell._server.logs import log
from workcell._server.paging import Page, bad_page_token
from workcell.agent import v1 as pb
from workcell.errors import PermissionDeniedError

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 500
REFRESH_SECONDS = 1.0


class ModelsApi:
    def __init__(self, models: Models, stored: StoredModelChoice) -> None:
        self._models, self._stored = models, stored
        # Or a refresh that read the row before a change could put the old choice back.
        self._changing = asyncio.Lock()

    async def list_models(
        self, request: pb.ListModelsRequest, caller: Caller
    ) -> pb.ListModelsResponse:
        check_id("query", request.query)
        if not re.match(r"\d:|\Z", request.page_token):
            raise bad_page_token()
        page: Page[pb.Model] = Page(request, DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
        listing = describe_models(self._models, request.query, request.page_token)
        async with aclosing(listing):
            async for model, key in listing:
                if not page.add(model, key):
                    break
        return pb.ListModelsResponse(
            models=page.items,
            next_page_token=page.next_token,
            defaults=describe_defaults(self._models),
        )

    async def set_models(
        self, request: pb.SetModelsRequest, caller: Caller
    ) -> pb.SetModelsResponse:
        if not caller.is_operator:
            raise PermissionDeniedError(
                "OPERATOR_ONLY",
                "The default models are every tenant's, so only the operator may change them. "
                "To choose for one task, set its `model`.",
            )
        change, models = _change_in(request), self._models
        async with self._changing:
            if request.use_settings:
                await models.check_choice(ModelChoice())
                models.choice = await self._stored.clear()
            else:
                await models.check_choice((await self._stored.get()).updated(change))
                models.choice = await self._stored.update(change)
            defaults = describe_defaults(models)
        log.info("default_models_set", primary=defaults.primary, fallback=defaults.fallback)
        return pb.SetModelsResponse(defaults=defaults)

    @asynccontextmanager
    async def following_other_replicas(self) -> AsyncIterator[None]:
        following = asyncio.create_task(self._keep_current())
        try:
            yield
        finally:
            following.cancel()

    async def _keep_current(self) -> None:
        while self._stored.is_shared:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                async with self._changing:
                    self._models.choice = await self._stored.get()
            except StoreUnavailableError as error:
                log.warning("default_models_not_refreshed", cause=error)


def _change_in(request: pb.SetModelsRequest) -> ModelChoice:
    fallback = request.fallback if request.HasField("fallback") else None
    change = ModelChoice(request.primary or None, fallback)
    require(
        request.use_settings == (change == ModelChoice()),
        "Give a primary, a fallback or both, or else use_settings alone.",
    )
    for field, name in (("primary", request.primary), ("fallback", request.fallback)):
        check_id(field, name)
        require(name == name.strip(), f"{field} starts or ends with a space. Remove it.")
    return change
