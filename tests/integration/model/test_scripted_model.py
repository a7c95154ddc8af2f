import asyncio
import json
import sys

import httpx
import openai
import pytest

from tests.integration.model.support import OK, PRIMARY, SMALL
from workcell.errors import ConfigurationError
from workcell.testing import ScriptedModel


def user(text):
    return {"role": "user", "content": text}


def calling(call_id="a", name="bash", arguments="{}", **more):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **more}


def result(call_id="a", content="out"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.fixture
async def client(server):
    async with openai.AsyncOpenAI(base_url=server.base_url, api_key="key", max_retries=0) as client:
        yield client


async def test_the_official_openai_package_reads_it(server, client):
    text, arguments = "Text in several pieces\u2028of a stream.", {"command": "echo " + "x" * 40}
    turn = {
        "text": text,
        "reasoning": "hm",
        "tool_calls": [{"name": "bash", "arguments": arguments}],
    }
    server.script("", [{**turn, "faults": [429, "error"], "usage": {"prompt_tokens": 11}}])
    asking = {"model": PRIMARY, "messages": [user("go")]}

    async def streamed():
        async with client.chat.completions.stream(**asking) as stream:
            return await stream.get_final_completion()

    with pytest.raises(openai.RateLimitError):
        await streamed()
    with pytest.raises(openai.APIError, match="Provider returned error"):
        await streamed()
    whole = await client.chat.completions.create(**asking)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    for completion in (await streamed(), whole):
        [choice] = completion.choices
        assert (choice.message.content, choice.finish_reason) == (text, "tool_calls")
        assert json.loads(choice.message.tool_calls[0].function.arguments) == arguments
        assert completion.usage.prompt_tokens == 11
    async for chunk in await client.chat.completions.create(**asking, stream=True):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert PRIMARY in [model.id async for model in client.models.list()]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([result()], "unexpected tool result"),
        ([calling(), user("hi"), result()], "no result directly after"),
        ([calling(), result(), calling(), result()], "must be unique"),
        ([calling(), result(content=" ")], "non-empty"),
        ([{"role": "assistant", "content": None}, user("hi")], "non-empty"),
        ([calling(name="a.b"), result()], "invalid tool name"),
        ([calling("a:0"), result("a:0")], "invalid tool call id"),
        ([calling(arguments="[]"), result()], "JSON object"),
        ([calling(reasoning_details=[{"signature": "another's"}]), result()], "signature"),
        ([{"role": "assistant", "content": "prefill"}], "must end with"),
        ([user("x" * 70_000)], "maximum context length is 16384"),
    ],
)
async def test_it_refuses_what_providers_refuse(server, client, messages, cause):
    server.script("", [OK] * 3)
    with pytest.raises(openai.BadRequestError, match=cause):
        await client.chat.completions.create(model=SMALL, messages=[user("go"), *messages])


async def test_the_request_says_which_turn_is_due(server, client):
    async def answer(*messages):
        completion = await client.chat.completions.create(model=PRIMARY, messages=messages)
        return completion.choices[0].message.content

    for match in ("", "job 1", "job 12"):
        server.script(match, [{"text": f"{match}/{n}"} for n in range(2)])
    step = [calling(), result()]
    assert await answer(user("do job 12"), *step) == await answer(user("do job 12"), *step)
    assert await answer(user("do job 12"), *step, user("hurry")) == "job 12/1"
    assert await answer(user("do job 12"), *step, user("now job 1")) == "job 1/0"
    assert await answer(user("other"), *step, user("hurry")) == "/1"
    assert len(server.requests_for("job 12")) == 4
    with pytest.raises(openai.BadRequestError, match="has no turn 3"):
        await answer(user("other"), *step, calling("b"), result("b"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'[{"text": "a",}]', "line 1 column"),
        (b"[]", "has no turns"),
        (b'[{"txt": "a"}]', r"turns\.0\.txt"),
        (b'{"turns": [{"faults": ["explode"]}]}', "'stall'"),
        (b"\xff\xff\xff", "not valid JSON"),
    ],
)
def test_a_bad_script_file_is_explained(tmp_path, content, cause):
    (tmp_path / "script.json").write_bytes(content)
    with pytest.raises(ConfigurationError, match=cause):
        ScriptedModel.from_file(tmp_path / "script.json")


async def test_the_command_serves_a_file_as_windows_saves_it(tmp_path):
    script = tmp_path / "script.json"
    script.write_bytes('\ufeff[\r\n\r\n{"text": "héllo"}\r\n]\r\n'.encode())

    def start(*more):
        command = ("-m", "workcell_cli", "scripted-model", script, *more)
        pipe = asyncio.subprocess.PIPE
        return asyncio.create_subprocess_exec(sys.executable, *command, stdout=pipe, stderr=pipe)

    process = await start()
    try:
        url = (await process.stdout.readline()).decode().removeprefix("listening on ").strip()
        async with httpx.AsyncClient(base_url=url) as client:
            body = {"model": PRIMARY, "messages": [user("go")]}
            reply = await client.post("/chat/completions", json=body)
        assert reply.json()["choices"][0]["message"]["content"] == "héllo"
        rival = await start("--listen", httpx.URL(url).netloc.decode())
        assert (await rival.communicate())[1].startswith(b"error: Can't listen")
        assert rival.returncode == 2
    finally:
        process.terminate()
    assert (await process.communicate(), process.returncode) == ((b"", b""), 0)
