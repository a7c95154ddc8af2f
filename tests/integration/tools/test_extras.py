"""A service that lacks an optional package says which extra has it."""

import sys
from unittest.mock import Mock

import pytest

from agent_service.memory.embeddings import open_embeddings
from agent_service.settings import AgentSettings
from agent_service.tools.catalog import open_catalog
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError


async def start_and_offer_web_fetch(settings):
    async with (
        open_embeddings(settings, None),
        open_catalog(settings, None, Mock(), None, None) as catalog,
    ):
        await catalog.offer(pb.RunTaskRequest(tools=["web_fetch"]))


@pytest.mark.parametrize(
    ("package", "extra"), [("trafilatura", "web"), ("mcp", "mcp"), ("fastembed", "embeddings")]
)
async def test_a_missing_package_is_one_line_that_names_the_extra(
    package, extra, monkeypatch, tmp_path
):
    (servers := tmp_path / "mcp.json").write_text('{"mcpServers": {"a": {"command": "true"}}}')
    needs = {"mcp": {"mcp_servers_path": servers}, "embeddings": {"embedding_model": "local:a"}}
    settings = AgentSettings(searxng_url="http://127.0.0.1", **needs.get(extra, {}))
    monkeypatch.setitem(sys.modules, package, None)

    with pytest.raises(WorkcellError, match=rf'^.*pip install "\.\[{extra}\]"$'):
        await start_and_offer_web_fetch(settings)
