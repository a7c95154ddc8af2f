"""Puts the layers together, from the outside in: cache, failover, retries, breaker, meter, HTTP."""

import asyncio
import contextlib
import difflib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import replace

from agent_service.model.breaker import Breakers, Watched
from agent_service.model.cache import Cached, ReplyStore
from agent_service.model.chat import ChatModel
from agent_service.model.endpoint import Endpoint
from agent_service.model.failover import Candidate, Failover
from agent_service.model.health import RecentCalls
from agent_service.model.images import DroppingUnusableImages
from agent_service.model.metering import Metered
from agent_service.model.observed import Observed
from agent_service.model.protocol import Model, ModelEvent, ModelRequest, Reply, Retry, Usage
from agent_service.model.retrying import DroppingStaleReasoning
from agent_service.model.timeouts import Gaps, Timeouts
from agent_service.model.truncation import NoticingTruncation
from agent_service.settings.model import ModelChoice, ModelSettings
from workcell._server.logs import log
from workcell._server.masking import Masker
from workcell.errors import ConfigurationError, InvalidArgumentError

PRIMARY_STALL_SECONDS = 30
FALLBACK_STALL_SECONDS = 20
FIRST_EVENT_FACTOR = 4
# Five minutes by default, in which a model writes a tool call as long as a reply may be.
QUIET_FACTOR = 10
MAX_REMEMBERED_SESSIONS = 10_000
MAX_NAME_CHARACTERS = 200


class Models:
    """The service's `Model`, and what the loop needs to know about the models behind it."""

    def __init__(self, settings: ModelSettings, reply_store: ReplyStore) -> None:
        self.choice = ModelChoice()
        """Every call reads it anew, so a change reaches running tasks too."""
        self.configured = (settings.primary_model, settings.fallback_model)
        self.endpoint = self._fallback_endpoint = Endpoint(settings, "model")
        if settings.fallback_base_url or settings.fallback_api_key:
            self._fallback_endpoint = Endpoint(settings, "fallback")
        self._settings, self._reply_store = settings, reply_store
        self._client = _client(settings)
        self._masker = Masker(settings.secret_values())
        self.breakers = Breakers(settings)
        self.recent_calls = RecentCalls()
        # Sessions whose latest call went to the fallback, oldest first.
        self._on_fallback: dict[str, None] = {}

    @property
    def primary(self) -> str:
        return self._defaults(self.choice)[0]

    @property
    def fallback(self) -> str:
        return self._defaults(self.choice)[1]

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        settings, (primary, fallback) = self._settings, self._candidates(request)
        model: Model = Failover(primary, fallback, settings.model_retry_seconds)
        if request.cache:
            bounds = settings.model_cache_seconds, settings.model_cache_entries
            model = Cached(model, self._reply_store, primary.endpoint.base_url, *bounds)
        request = replace(request, model=primary.name)
        async with contextlib.aclosing(model.stream(request)) as events:
            async for event in events:
                if isinstance(event, Retry | Reply):
                    asked = event.next_model if isinstance(event, Retry) else event.message.model
                    self._remember(request.session_id, on_fallback=asked != primary.name)
                yield event

    async def check(self, request: ModelRequest) -> None:
        await asyncio.gather(*map(_check_name, filter(None, self._candidates(request))))

    async def check_choice(self, choice: ModelChoice) -> None:
        candidates = self._candidates(ModelRequest("", []), choice)
        await asyncio.gather(*map(_check_name, filter(None, candidates)))

    async def priced(self, request: ModelRequest) -> bool:
        """Whether a cost budget can be enforced, whichever model answers."""
        return None not in [
            await candidate.endpoint.catalog.cost(candidate.name, Usage())
            for candidate in filter(None, self._candidates(request))
        ]

    def awaits_prices(self, request: ModelRequest) -> bool:
        candidates = filter(None, self._candidates(request))
        return not all(candidate.endpoint.catalog.has_answered for candidate in candidates)

    async def input_limit(self, request: ModelRequest) -> int:
        """The prompt tokens that fit the model that would answer now, with room for its reply."""
        primary, fallback = self._candidates(request)
        limit, _ = await primary.room(request)
        session = request.session_id
        if fallback and (session in self._on_fallback or primary.breaker.is_open(session)):
            return min(limit, (await fallback.room(request))[0])
        return limit

    async def can_see(self, model: str) -> bool:
        name = model or self.primary
        return (await self.endpoint_of(name).catalog.info(name)).sees_images

    async def aclose(self) -> None:
        for endpoint in {self.endpoint, self._fallback_endpoint}:
            await endpoint.aclose()

    def default_routes(self) -> list[tuple[str, Endpoint]]:
        """The primary and, if there is one, the fallback."""
        candidates = filter(None, self._candidates(ModelRequest("", [])))
        return [(candidate.name, candidate.endpoint) for candidate in candidates]

    def endpoint_of(self, name: str) -> Endpoint:
        """Where a task that names it as its primary is sent."""
        return self._route(name, self.choice, self.endpoint)

    def _defaults(self, choice: ModelChoice) -> tuple[str, str]:
        primary = choice.primary or self._settings.primary_model
        if choice.fallback is not None:
            return primary, choice.fallback
        # The default fallback goes by OpenRouter's name, which most other servers don't know.
        name, endpoint = self._settings.fallback_model, self._fallback_endpoint
        chosen = self._settings.model_fields_set & {"fallback_model", "fallback_base_url"}
        known = endpoint.dialect == "openrouter" or name in endpoint.catalog.listed
        return primary, name if chosen or known or not endpoint.catalog.listed else ""

    def _route(self, name: str, choice: ModelChoice, by_role: Endpoint) -> Endpoint:
        """A default model stays at its endpoint in either role, so that the two can be swapped."""
        for primary, fallback in (self.configured, (choice.primary, choice.fallback)):
            if name == primary == fallback:
                break
            if name in (primary, fallback):
                return self.endpoint if name == primary else self._fallback_endpoint
        return by_role

    def _candidates(
        self, request: ModelRequest, choice: ModelChoice | None = None
    ) -> tuple[Candidate, Candidate | None]:
        choice = choice or self.choice
        primary, fallback = self._defaults(choice)
        name = request.model or primary
        other = fallback if request.fallback is None else request.fallback
        own = self._route(name, choice, self.endpoint)
        endpoint = self._route(other, choice, self._fallback_endpoint)
        if not other or (other, endpoint) == (name, own):
            return self._candidate(name, own, PRIMARY_STALL_SECONDS, is_last=True), None
        return (
            self._candidate(name, own, PRIMARY_STALL_SECONDS, is_last=False),
            self._candidate(other, endpoint, FALLBACK_STALL_SECONDS, is_last=True),
        )

    def _candidate(
        self, name: str, endpoint: Endpoint, default_stall: float, *, is_last: bool
    ) -> Candidate:
        settings, breaker = self._settings, self.breakers.use(endpoint, name)
        # Ollama sends nothing at all while the model writes a tool call, nor llama.cpp while it
        # reads a prompt. With no other model left to ask, it is better to wait than to give up.
        may_be_silent = is_last and endpoint.dialect == "compatible"
        model = self._client(endpoint, timeouts_for(settings, default_stall, may_be_silent))
        model = Metered(NoticingTruncation(model, endpoint), endpoint, self._masker)
        model = DroppingStaleReasoning(Observed(model, endpoint, breaker, self.recent_calls))
        model = Watched(DroppingUnusableImages(model), breaker)
        return Candidate(name, endpoint, model, breaker, settings.model_max_tokens)

    def _remember(self, session: str, on_fallback: bool) -> None:
        self._on_fallback.pop(session, None)
        if on_fallback:
            self._on_fallback[session] = None
        if len(self._on_fallback) > MAX_REMEMBERED_SESSIONS:
            del self._on_fallback[next(iter(self._on_fallback))]


@contextlib.asynccontextmanager
async def open_models(
    settings: ModelSettings, reply_store: ReplyStore, choice: ModelChoice | None = None
) -> AsyncIterator[Models]:
    async with contextlib.aclosing(Models(settings, reply_store)) as models:
        models.choice = choice or ModelChoice()
        try:
            await models.check_choice(models.choice)
        except InvalidArgumentError as error:
            if not models.choice.set_at:
                raise ConfigurationError(
                    f"{error} Check WORKCELL_PRIMARY_MODEL and WORKCELL_FALLBACK_MODEL."
                ) from None
            # The cure is SetModels, which needs a running service.
            log.warning("default_model_unknown", cause=f"{error} Run `workcell models set`.")
        yield models


def timeouts_for(settings: ModelSettings, default_stall: float, may_be_silent: bool) -> Timeouts:
    stall, first = settings.model_stall_seconds, settings.model_first_event_seconds
    quiet = settings.model_quiet_seconds or (stall or PRIMARY_STALL_SECONDS) * QUIET_FACTOR
    silence = stall or (quiet if may_be_silent else default_stall)
    first_silence = first or silence * FIRST_EVENT_FACTOR
    return Timeouts(
        Gaps(first_silence, silence),
        Gaps(first or max(quiet, first_silence), quiet),
        settings.model_call_seconds,
    )


def _client(settings: ModelSettings) -> Callable[[Endpoint, Timeouts], Model]:
    if settings.model_client == "builtin":
        return ChatModel
    try:
        from agent_service.model.vercel import VercelModel
    except ImportError:
        raise ConfigurationError(
            "WORKCELL_MODEL_CLIENT=vercel needs Python 3.12 or newer, and the extra `vercel`."
        ) from None
    return VercelModel


async def _check_name(candidate: Candidate) -> None:
    name, catalog = candidate.name[:MAX_NAME_CHARACTERS], candidate.endpoint.catalog
    if name != candidate.name or await catalog.is_unknown(name):
        near = difflib.get_close_matches(name, catalog.listed, n=1)
        remedy = f"Did you mean {near[0]!r}?" if near else "Use a name that its /models lists."
        raise InvalidArgumentError(
            "UNKNOWN_MODEL", f"{candidate.endpoint.base_url} has no model {name!r}. {remedy}"
        )
