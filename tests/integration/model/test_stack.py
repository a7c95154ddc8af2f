"""Money, limits, the cache, and what the stack knows of its models."""

import asyncio
import json
import time

import pytest
import structlog

from agent_service.model.endpoint import Endpoint
from agent_service.model.protocol import (
    AssistantMessage,
    ContextOverflowError,
    Image,
    TextDelta,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from agent_service.settings.model import ModelSettings
from tests.integration.model.support import (
    FALLBACK,
    OK,
    PRIMARY,
    SMALL,
    MemoryStore,
    ask,
    chunk,
    raw,
    request,
    sse,
)
from tests.support.services import eventually
from workcell.errors import ConfigurationError, InvalidArgumentError

COUNTS = {"prompt_tokens": 1000, "completion_tokens": 100, "cached_tokens": 400}


def list_models(server, *entries):
    server.routes["GET /models"] = lambda exchange: exchange.reply(200, {"data": entries})


@pytest.mark.parametrize(
    ("model", "reported", "cost"),
    [
        (PRIMARY, {"cost": 0.5}, 0.5),
        (PRIMARY, {"cost": 0}, 0),
        (PRIMARY, {"cost": 1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 3),
        (PRIMARY, {"cost": None}, 0.003),
        (PRIMARY, {"cost": -1}, 0.003),
        ("scripted/unpriced", {}, None),
    ],
)
async def test_cost_is_reported_or_computed_or_unknown(server, models, model, reported, cost):
    server.script("", [{"usage": COUNTS | reported, **OK}])
    with structlog.testing.capture_logs() as lines:
        usage = (await ask(models, model=model)).usage
    assert usage == Usage(1000, 100, 400, pytest.approx(cost))
    assert [(line["model"], line["prompt_tokens"], line["cost_usd"]) for line in lines] == [
        (model, 1000, usage.cost_usd)
    ]


async def test_missing_usage_is_estimated(server, models):
    server.script("", [raw(sse(chunk("stop", content="word " * 100)))])
    usage = (await ask(models)).usage
    assert usage.prompt_tokens > 0 and 100 <= usage.completion_tokens < 200 and usage.cost_usd > 0


@pytest.mark.parametrize("model", [PRIMARY, "scripted/unpriced"])
async def test_a_stream_that_breaks_before_its_usage_is_not_free(server, models, model):
    faults = [503, {"kind": "eof", "after_events": 100}]
    server.script("", [{"reasoning": "hm " * 300, "text": "word " * 300, "faults": faults}])
    refused, broken = (retry.usage for retry in (await ask(models, model=model)).retries)
    assert refused == Usage()
    assert broken.prompt_tokens > 0 and 350 < broken.completion_tokens < 500
    assert broken.cost_usd > 0 if model == PRIMARY else broken.cost_usd is None


async def test_a_budget_needs_the_price_of_both_models(connect, models):
    unpriced = "scripted/unpriced"
    assert await models.priced(request())
    assert not await models.priced(request(model=unpriced))
    assert not await models.priced(request(fallback=unpriced))
    assert await (await connect(model_prices=[f"{unpriced}=0/0"])).priced(request(model=unpriced))


@pytest.mark.parametrize(("status", "is_awaited"), [(503, True), (404, False)])
async def test_a_list_that_is_down_may_yet_bring_prices(server, connect, status, is_awaited):
    server.routes["GET /models"] = lambda exchange: exchange.reply(status, {})
    models = await connect()
    assert not await models.priced(request())
    assert models.awaits_prices(request()) == is_awaited


async def test_the_bundled_table_goes_by_the_providers_url(monkeypatch):
    monkeypatch.setattr("agent_service.model.catalog.ModelCatalog._refresh", lambda self: None)

    def catalog(url):
        return Endpoint(ModelSettings(model_base_url=url), "model").catalog

    usage, openai = Usage(1000, 100), catalog("https://api.openai.com/v1")
    assert 0 < await openai.cost("gpt-6-luna", usage) < 0.01
    assert (await openai.info("gpt-6-luna")).window > 500_000
    price = await openai.price("gpt-6-luna")
    listed = 1000 * price.prompt + 100 * price.completion
    assert listed == pytest.approx(await openai.cost("gpt-6-luna", usage))
    assert 0 < price.cached < price.prompt < price.completion
    assert await catalog("https://models.example.com/v1").cost("gpt-6-luna", usage) is None


async def test_only_openrouter_gets_its_own_fields(server, connect):
    server.script("", [OK])
    await ask(await connect(), session_id="task", temperature=0, max_tokens=99)
    list_models(server, {"id": PRIMARY})
    await ask(await connect(), session_id="task")
    routed, plain = server.requests
    assert (routed["session_id"], routed["cache_control"]) == ("task", {"type": "ephemeral"})
    assert (routed["temperature"], routed["max_tokens"]) == (0, 99)
    assert plain.keys() == {"model", "messages", "tools", "stream", "stream_options", "max_tokens"}


@pytest.mark.parametrize(
    "entry",
    [{"meta": {"n_ctx": 4096}}, {"max_model_len": 4096}, {"context_window": 4096}],
)
async def test_other_servers_windows(server, connect, entry):
    list_models(server, {"id": "local", **entry}, {"id": "odd", "pricing": "free"})
    models = await connect(primary_model="local")
    assert (await models.input_limit(request()), models.fallback) == (3072, "")
    await models.check(request(model="an-alias"))


async def test_an_unlisted_window_is_learned_from_an_overflow(server, connect):
    list_models(server, {"id": SMALL})
    models = await connect(primary_model=SMALL, model_max_tokens=384)
    with pytest.raises(ContextOverflowError):
        await ask(models, UserMessage("x" * 99_999))
    assert await models.input_limit(request()) == 16_000


async def test_a_proxy_is_not_used_for_loopback(server, connect, monkeypatch):
    for name, value in (("http_proxy", "http://127.0.0.1:0"), ("no_proxy", "")):
        monkeypatch.setenv(name, value)
    server.script("", [OK])
    assert (await ask(await connect())).retries == []
    monkeypatch.setenv("https_proxy", "gopher://proxy.example.com")
    with pytest.raises(ConfigurationError, match="_PROXY"):
        Endpoint(ModelSettings(model_base_url="https://models.example.com/v1"), "model")


async def test_a_setting_gives_the_window(connect):
    models = await connect(model_windows=[f"{PRIMARY}=8000"])
    assert await models.input_limit(request()) == 6000
    assert await models.input_limit(request(max_tokens=500)) == 7500


async def test_unknown_models_are_named(server, connect, models):
    with pytest.raises(InvalidArgumentError, match=f"claude-sonet.*Did you mean '{PRIMARY}'"):
        await models.check(request(fallback="anthropic/claude-sonet-5.5"))
    with pytest.raises(ConfigurationError, match=r"'nope'.*WORKCELL_PRIMARY_MODEL"):
        await connect(primary_model="nope")
    for name in (server.add_model("new/today"), f"{PRIMARY}:nitro", "~vendor/latest"):
        await models.check(request(model=name))


async def test_a_hanging_list_of_models_blocks_nothing(server, connect, monkeypatch):
    monkeypatch.setattr("agent_service.model.catalog.WAIT_SECONDS", 0.05)
    server.routes["GET /models"] = lambda exchange: exchange.reader.read()
    server.script("", [OK])
    models = await connect()
    await models.check(request())
    assert (await ask(models)).text == "ok"


async def test_images_reach_only_a_model_that_can_see(server, models):
    server.script("", [OK, OK])
    picture = (Image("image/png", b"png"),)
    turn = AssistantMessage(PRIMARY, "", (ToolCall("a", "bash", {}),))
    history = [UserMessage("look", picture), turn, ToolMessage("a", "a chart", picture)]
    for model, images in ((PRIMARY, 2), ("scripted/blind", 0)):
        await ask(models, *history, model=model)
        assert json.dumps(server.requests[-1]).count("data:image/png;base64,cG5n") == images
        assert await models.can_see(model) == bool(images)
    assert not server.refusals


async def test_500_streams_run_at_once_by_default(server, models):
    everyone, arrived = asyncio.Event(), []

    async def wait_for_everyone(body):
        arrived.append(body)
        if len(arrived) == 500:
            everyone.set()
        await everyone.wait()
        return OK

    server.script("", [wait_for_everyone])
    outcomes = await asyncio.gather(*(ask(models) for _ in range(500)))
    assert not any(outcome.retries for outcome in outcomes)


async def test_the_concurrency_limit(server, connect):
    release, running, most = asyncio.Event(), 0, 0

    async def counted(body):
        nonlocal running, most
        most = max(most, running := running + 1)
        await release.wait()
        running -= 1
        return OK

    server.script("", [counted])
    models = await connect(model_max_concurrency=2)
    calls = asyncio.gather(*(ask(models) for _ in range(6)))
    await eventually(lambda: running >= 2)
    release.set()
    await calls
    assert most == 2


async def test_the_rate_limit(server, connect):
    server.script("", [OK])
    models = await connect(model_requests_per_minute=600)
    started = time.monotonic()
    await asyncio.gather(*(ask(models) for _ in range(20)))
    assert time.monotonic() - started >= 0.95  # a second's worth at once, then ten a second


async def test_a_connection_is_used_again(server, models):
    chat, peers = server.routes["POST /chat/completions"], set()

    async def noting(exchange):
        peers.add(exchange.writer.get_extra_info("peername"))
        await chat(exchange)

    server.routes["POST /chat/completions"] = noting
    server.script("", [OK])
    for _ in range(5):
        await ask(models)
    assert len(peers) < 5


async def test_a_connection_that_was_interrupted_while_closing_is_dropped(
    server, connect, monkeypatch
):
    monkeypatch.setattr("agent_service.model.connections.DRAIN_SECONDS", 0)
    server.script("", [OK])
    models = await connect(model_first_event_seconds=10)
    for _ in range(3):
        assert (await ask(models)).retries == []


async def test_the_cache_serves_only_the_same_request_from_the_same_tenant(server, connect):
    server.script("", [{"text": "a private answer", "tool_calls": [{"name": "bash"}]}])
    models = await connect(store := MemoryStore())
    first = await ask(models, cache=True, tenant="a", session_id="one")
    again = await ask(models, cache=True, tenant="a", session_id="two")
    assert (again.message, again.shown, again.usage) == (first.message, first.text, Usage())
    assert len(server.requests) == 1
    for change in ({"cache": False}, {"tenant": "b"}, {"temperature": 1}, {"model": SMALL}):
        await ask(models, **{"cache": True, "tenant": "a"} | change)
    assert len(server.requests) == 5
    assert not any(b"private" in value for value in store.entries.values())
    store.entries = dict.fromkeys(store.entries, b"damaged")
    assert (await ask(models, cache=True, tenant="a")).usage.cost_usd > 0


async def test_the_fallbacks_reply_is_not_cached(server, connect):
    server.script("", [{"faults": [404], **OK}])
    models = await connect(store := MemoryStore())
    assert ((await ask(models, cache=True)).model, store.entries) == (FALLBACK, {})


def test_the_openrouter_key_goes_to_no_other_server():
    def key(prefix, **settings):
        return Endpoint(ModelSettings(openrouter_api_key=" key\r\n", **settings), prefix).api_key

    assert key("model") == "key"
    assert key("model", model_base_url="https://models.example.com/v1") == ""
    assert key("fallback", fallback_base_url="http://localhost:11434/v1") == ""
    with pytest.raises(ConfigurationError, match="OPENROUTER_API_KEY is not set"):
        Endpoint(ModelSettings(), "model")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WORKCELL_MODEL_BASE_URL", "localhost:11434"),
        ("WORKCELL_MODEL_BASE_URL", "http://localhost:99999/v1"),
        ("WORKCELL_MODEL_WINDOWS", "32768"),
        ("WORKCELL_MODEL_PRICES", "mine=cheap"),
        ("OPENROUTER_API_KEY", "two words"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv("WORKCELL_ENV_FILE", "/dev/null")
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=f"{name} is not valid"):
        ModelSettings.load()


async def test_text_that_comes_in_one_read_is_one_delta(server, models):
    server.script("", [{"text": "word " * 20}])
    assert (await ask(models)).events[:-1] == [TextDelta("word " * 20)]
