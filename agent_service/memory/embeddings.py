"""Turns texts into vectors, at an `/embeddings` endpoint or in this process."""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from agent_service.extras import require_extra
from agent_service.model.connections import Connections
from agent_service.model.endpoint import Endpoint
from agent_service.model.failures import from_response
from agent_service.settings import AgentSettings
from agent_service.store.database import Vector
from workcell.errors import ConfigurationError

Embed = Callable[[Sequence[str]], Awaitable[list[Vector]]]

LOCAL = "local:"
MAX_BODY_BYTES = 32 * 1024 * 1024


@contextlib.asynccontextmanager
async def open_embeddings(
    settings: AgentSettings, primary: Endpoint
) -> AsyncIterator[Embed | None]:
    name, key = settings.embedding_model, settings.embedding_api_key
    if not name:
        yield None
    elif name.startswith(LOCAL):
        model = await asyncio.to_thread(_load, name.removeprefix(LOCAL))
        yield partial(_embed_here, model, ThreadPoolExecutor(1, "embeddings"))
    elif settings.embedding_base_url or key:
        url = settings.embedding_base_url or primary.base_url
        own = Connections(url, key.get_secret_value() if key else "")
        async with contextlib.aclosing(own):
            yield partial(_ask, own, name)
    else:
        yield partial(_ask, primary.connections, name)


async def _ask(connections: Connections, model: str, texts: Sequence[str]) -> list[Vector]:
    request = json.dumps({"model": model, "input": texts}).encode()
    async with connections.request("POST", "/embeddings", request) as response:
        body = await response.read(MAX_BODY_BYTES)
    if response.status_code != 200:
        raise from_response(response.status_code, body, response.headers)

    def parse() -> list[Vector]:
        items = sorted(json.loads(body)["data"], key=lambda item: item.get("index", 0))
        return [_unit(item["embedding"]) for item in items]

    return await asyncio.to_thread(parse)


async def _embed_here(model: Any, thread: ThreadPoolExecutor, texts: Sequence[str]) -> list[Vector]:
    return await asyncio.get_running_loop().run_in_executor(
        thread, lambda: [_unit(vector.tolist()) for vector in model.embed(texts)]
    )


def _unit(vector: Vector) -> Vector:
    if not 0 < (length := math.hypot(*vector)) < math.inf:
        raise ValueError("an embedding is empty or not finite")
    return [value / length for value in vector]


def _load(name: str) -> Any:
    require_extra("embeddings", "A local WORKCELL_EMBEDDING_MODEL")
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    try:
        known = {each["model"].lower() for each in TextEmbedding.list_supported_models()}
        if name.lower() not in known:
            # Laid out as sentence-transformers exports to ONNX. Nothing here reads `dim`.
            TextEmbedding.add_custom_model(
                name, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=name), dim=0
            )
        return TextEmbedding(
            name,
            cache_dir=str(platformdirs.user_cache_path("workcell") / "models"),
            threads=1,  # more would spin between queries, on cores that tasks need
            specific_model_path=name if Path(name).is_absolute() else None,
        )
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ConfigurationError(
            f"Can't load the embedding model {name}: {cause} Check WORKCELL_EMBEDDING_MODEL."
        ) from None
