"""Sandboxes over MCP, through the official client."""

import base64

import pytest

from tests.integration.frontends.test_mcp import over_http, over_stdio, use
from tests.integration.previews.support import visitor
from tests.integration.sandbox_frontends.support import id_of
from tests.support.services import TOKEN, eventually

pytestmark = pytest.mark.slow
PNG = base64.b64encode(b"\x89PNG and the rest").decode()


def connected(frontend, transport):
    if transport == "http":
        return over_http(frontend)
    arguments = ["mcp", "--server", frontend.agent.address]
    return over_stdio("workcell", arguments, WORKCELL_TOKEN=TOKEN)


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_a_sandbox_keeps_its_files_from_call_to_call(frontend, transport):
    async with connected(frontend, transport) as client:
        labels = {"over": transport}
        made = await use(client, "create_sandbox", files={"a.txt": "é\n"}, labels=labels)
        box = {"sandbox_id": made["sandbox_id"]}
        await use(client, "write_sandbox_file", path="b.bin", base64="/wA=", **box)
        ran = await use(client, "run_in_sandbox", command="cat a.txt - | tee c", stdin="!", **box)
        assert (ran["stdout"], ran["exit_code"]) == ("é\n!", 0)

        await use(client, "pause_sandbox", **box)
        (listed,) = (await use(client, "list_sandboxes", labels=labels))["sandboxes"]
        assert listed["state"] == "paused"
        assert (await use(client, "resume_sandbox", **box))["state"] == "running"

        entries = (await use(client, "list_sandbox_files", **box))["entries"]
        assert [entry["name"] for entry in entries] == ["a.txt", "b.bin", "c"]
        assert await use(client, "read_sandbox_file", path="b.bin", **box) == {"base64": "/wA="}
        await use(client, "delete_sandbox", **box)
        gone = await use(client, "run_in_sandbox", command="true", **box)
        assert gone["error"]["reason"] == "SANDBOX_NOT_FOUND"


async def test_a_long_text_comes_in_pieces_of_whole_characters(frontend, box):
    text, file = "€" * 50_000, {"sandbox_id": id_of(box), "path": "/tmp/long"}
    async with over_http(frontend) as client:
        await use(client, "write_sandbox_file", text=text, **file)
        pieces = [await use(client, "read_sandbox_file", **file)]
        while offset := pieces[-1].get("next_offset"):
            pieces.append(await use(client, "read_sandbox_file", offset=offset, **file))
    assert len(pieces) == 3 and "".join(piece["text"] for piece in pieces) == text


async def test_a_cell_keeps_its_variables_and_shows_its_images(frontend, box):
    given = {"sandbox_id": id_of(box)}
    show = "display({'image/png': %r, 'text/plain': 'plot'}, raw=True)"
    code = f"print('y' * 100_000); {show % PNG}; {show % 'not base64!'}; x + 1"
    async with over_http(frontend) as client:
        await use(client, "run_code", code="x = 41", **given)
        reply = await client.call_tool("run_code", {"code": code, **given})
        failed = await use(client, "run_code", code="1 / 0", **given)

    text, image = reply.content
    assert reply.structured_content["results"] == ["plot", "plot", "42"]
    assert base64.b64decode(image.data).startswith(b"\x89PNG") and len(text.text) < 40_000
    assert failed["error"]["name"] == "ZeroDivisionError"


async def test_a_background_server_gets_a_preview(frontend, box):
    given = {"sandbox_id": id_of(box)}
    server = "echo hello >index.html; python3 -m http.server 8000"
    async with over_http(frontend) as client, visitor() as http:
        started = await use(client, "run_in_sandbox", command=server, background=True, **given)
        url = (await use(client, "create_preview", port=8000, **given))["url"]

        async def is_served():
            return (await http.get(url)).text == "hello\n"

        assert started == {"status": "started"} and await eventually(is_served)


async def test_a_sandbox_whose_files_are_refused_is_not_left_behind(frontend):
    files, labels = {"a": "", "a/b": ""}, {"left": "behind"}
    async with over_http(frontend) as client:
        made = await use(client, "create_sandbox", files=files, labels=labels)
        assert made["error"]["reason"] == "NOT_A_DIRECTORY"
        assert not (await use(client, "list_sandboxes", labels=labels))["sandboxes"]
