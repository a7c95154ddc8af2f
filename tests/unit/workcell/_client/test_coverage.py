"""The clients and their reference pages keep up with the protos, and with each other."""

import inspect
import re
import subprocess
import sys

import pytest

import workcell
from tests.support.services import ROOT
from workcell._client.connection import Connection
from workcell.agent.v1 import agent_pb2
from workcell.sandbox.v1 import sandbox_pb2

RPCS = {
    method.name
    for module in (agent_pb2, sandbox_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
CLASSES = {
    "Client": "client.ts",
    "SandboxClient": "sandbox-client.ts",
    "Sandbox": "sandbox.ts",
    "Process": "commands.ts",
}
TYPESCRIPT = ROOT / "clients/typescript/src"


def found(pattern, *paths):
    return {name for path in paths for name in re.findall(pattern, path.read_text(), re.MULTILINE)}


def python_methods(kind):
    names = {name for name, _ in inspect.getmembers(kind, inspect.isfunction)}
    plumbing = dir(Connection) if kind.__name__.endswith("Client") else ()
    return {name for name in names.difference(plumbing) if not name.startswith("_")}


def typescript_methods(kind):
    source = (TYPESCRIPT / CLASSES[kind]).read_text()
    body = re.search(rf"^export class {kind}\b.*?^}}", source, re.M | re.S)
    return set(re.findall(r"^  (?:async )?\*?(\w+)\(", body[0], re.M)) - {"constructor", "close"}


def documented_methods(language, kind):
    page = (ROOT / f"docs/reference/{language}.md").read_text()
    section = page.partition(f"\n## {kind}\n")[2].partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    return set(re.findall(r"`(\w+)\(", first_cells))


def test_the_python_clients_call_every_rpc():
    assert found(r"\.stub\.([A-Z]\w+)", *(ROOT / "workcell/_client").glob("*.py")) == RPCS


def test_the_typescript_clients_call_every_rpc():
    called = found(r"\(\s*rpc\.(\w+)", *TYPESCRIPT.glob("*.ts"))
    assert {name[0].upper() + name[1:] for name in called} == RPCS


@pytest.mark.parametrize("kind", ["SandboxClient", "Sandbox", "Process"])
def test_the_blocking_classes_have_every_method(kind):
    blocking = getattr(workcell, f"Blocking{kind}")
    assert python_methods(blocking) == python_methods(getattr(workcell, kind))


@pytest.mark.parametrize("kind", CLASSES)
def test_the_reference_pages_list_every_method(kind):
    assert documented_methods("python", kind) == python_methods(getattr(workcell, kind))
    assert documented_methods("typescript", kind) == typescript_methods(kind)


def test_importing_the_clients_loads_nothing_of_the_servers():
    program = "from workcell import *; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    ours = ("agent_service", "sandbox_service", "workcell_cli", "workcell._server")
    theirs = "alembic cryptography docker fastapi httpx jinja2 opentelemetry"
    theirs += " prometheus_client sqlalchemy structlog uvloop"

    assert "workcell._client.blocking" in loaded
    assert [name for name in loaded if name.startswith((*ours, *theirs.split()))] == []
