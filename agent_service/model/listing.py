"""Describes the models that a task can name: their prices, windows and breakers."""

import asyncio
from collections.abc import AsyncGenerator

from agent_service.model.endpoint import Endpoint
from agent_service.model.health import show_breaker
from agent_service.model.stack import MAX_NAME_CHARACTERS, Models
from workcell.agent import v1 as pb


def describe_defaults(models: Models) -> pb.DefaultModels:
    defaults = pb.DefaultModels(primary=models.primary, fallback=models.fallback)
    if set_at := models.choice.set_at:
        defaults.set_time.FromMicroseconds(int(set_at * 1e6))
    return defaults


async def describe_models(
    models: Models, query: str = "", after: str = ""
) -> AsyncGenerator[tuple[pb.Model, str], None]:
    """The defaults come first. Each model has a key, after which a later call can go on."""
    listed = await models.endpoint.catalog.names()
    defaults = models.default_routes()
    keyed = {f"{place}:{route[0]}": route for place, route in enumerate(defaults)}
    for name in {*listed, *models.configured}:
        if (route := (name, models.endpoint_of(name))) not in defaults:
            keyed[f"2:{name}"] = route
    for key, (name, endpoint) in sorted(keyed.items()):
        can_be_named = name and name.isprintable() and len(name) <= MAX_NAME_CHARACTERS
        if can_be_named and key > after and query.lower() in name.lower():
            yield await _describe(models, name, endpoint), key
            await asyncio.sleep(0)  # a search of the bundled table of prices takes a moment


async def _describe(models: Models, name: str, endpoint: Endpoint) -> pb.Model:
    catalog = endpoint.catalog
    info = await catalog.info(name)
    model = pb.Model(
        name=name,
        context_window=info.window,
        window_is_assumed=info.window_is_assumed,
        sees_images=info.sees_images,
    )
    if price := await catalog.price(name):
        model.price.SetInParent()  # a free model's price is known too
        model.price.prompt_usd = _for_a_million(price.prompt)
        model.price.completion_usd = _for_a_million(price.completion)
        model.price.cached_prompt_usd = _for_a_million(price.cached)
    show_breaker(model, models.breakers.find(endpoint, name))
    return model


def _for_a_million(usd_a_token: float) -> float:
    return round(usd_a_token * 1e6, 6)
