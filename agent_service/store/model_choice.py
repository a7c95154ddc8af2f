"""The default models that the operator has chosen in place of those in the settings."""

import json
import time
from typing import Any

from sqlalchemy import Row, delete, select

from agent_service.settings.model import ModelChoice, ModelSettings
from agent_service.store.database import Database
from agent_service.store.schema import model_choice
from workcell._server.logs import log

_ONLY_ROW = 1


class StoredModelChoice:
    def __init__(self, database: Database, settings: ModelSettings) -> None:
        self._database = database
        self._in_settings = json.dumps([settings.primary_model, settings.fallback_model])
        self.is_shared = database.is_shared

    async def get(self) -> ModelChoice:
        return _choice(await self._database.first(select(model_choice)))

    async def at_start(self) -> ModelChoice:
        """If the settings' models have changed since the choice, they are the later word."""
        outdated = model_choice.c.replaces != self._in_settings
        if await self._database.count(model_choice, outdated):
            await self._database.change(delete(model_choice).where(outdated), essential=True)
            log.warning("default_models_reset", cause="the settings name other models than before")
        return await self.get()

    async def update(self, change: ModelChoice) -> ModelChoice:
        """Writes only what the change names, so that two replicas' changes both count."""
        named = {"primary_model": change.primary, "fallback_model": change.fallback}
        values: dict[str, Any] = {column: v for column, v in named.items() if v is not None}
        values |= {"replaces": self._in_settings, "set_at": time.time()}
        writing = (
            self._database.upsert(model_choice)
            .values(id=_ONLY_ROW, **values)
            .on_conflict_do_update(index_elements=["id"], set_=values)
            .returning(model_choice)
        )
        return _choice(await self._database.run_essential(lambda c: c.execute(writing).one()))

    async def clear(self) -> ModelChoice:
        await self._database.change(delete(model_choice), essential=True)
        return ModelChoice()


def _choice(row: Row[Any] | None) -> ModelChoice:
    return ModelChoice(row.primary_model, row.fallback_model, row.set_at) if row else ModelChoice()
