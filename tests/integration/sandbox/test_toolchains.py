"""Each toolchain downloads from a private registry with no setup: `make test-toolchains`."""

import hashlib

import pytest

from tests.support.registry import AUTHORIZATION, registry_in
from tests.support.sandboxes import private_service
from tests.support.web import THROUGH_THE_GATE
from tests.support.workspace import host_git, new_workspace, write_tree
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow

IMAGE = "workcell-test/toolchains"
SET_UP = {
    "allowed_hosts": ["localhost"],
    "downloads_only": True,
    "credentials": [pb.Credential(host="localhost", value=AUTHORIZATION)],
}
JAVA = b"""
import java.net.*;
import java.net.http.*;

class Get {
    public static void main(String[] arguments) throws Exception {
        URI uri = URI.create(arguments[0]);
        var request = HttpRequest.newBuilder(uri).build();
        var answer = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
        System.out.print(answer.body() + new String(uri.toURL().openStream().readAllBytes()));
    }
}
"""
PARENT = "<groupId>test</groupId><artifactId>parent</artifactId><version>1</version>"
POM = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
CRATE = '[package]\nname = "{}"\nversion = "1.0.0"\n[lib]\npath = "README"\n'
# Go sends nothing for the name `localhost` through a proxy, so Go's programs get it with a dot.
CLIENTS = {
    "requests": (
        "python3 -c 'import requests, sys; print(requests.get(sys.argv[1]).text)' $URL/page.html",
        "<p>hello</p>",
    ),
    "wget": ("wget -qO- $URL/page.html", "<p>hello</p>"),
    "java": ("java Get.java $URL/page.html", "<p>hello</p>" * 2),
    "maven": ("mvn --batch-mode validate", "BUILD SUCCESS"),
    "go": ("GOPROXY=$DOTTED GOSUMDB=off go list -m tiny.test@v1.0.0", "tiny.test v1.0.0"),
    "cargo": ("cargo fetch; cat ~/.cargo/git/checkouts/*/*/README", "cloned"),
    "git-lfs": (
        "git lfs install; git clone -c lfs.url=$DOTTED/lfs $URL/repo/.git; wc -c <repo/data",
        "2097152",
    ),
}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with registry_in(folder) as registry:
        large = (folder / "large").read_bytes()
        pointer = (
            "version https://git-lfs.github.com/spec/v1\n"
            f"oid sha256:{hashlib.sha256(large).hexdigest()}\nsize {len(large)}\n"
        )
        files = {
            "test/parent/1/parent-1.pom": POM.format(PARENT),
            "tiny.test/@v/v1.0.0.info": '{"Version": "v1.0.0"}',
            "tiny.test/@v/v1.0.0.mod": "module tiny.test",
            "repo/Cargo.toml": CRATE.format("tiny"),
            "repo/.gitattributes": "data filter=lfs",
            "repo/data": pointer,
        }
        write_tree(folder, {name: text.encode() for name, text in files.items()})
        host_git(folder / "repo", "add", ".")
        host_git(folder / "repo", "-c", "user.name=a", "-c", "user.email=a@a.test", "commit", "-mb")
        yield registry


@pytest.fixture(scope="module")
async def gated(registry, tmp_path_factory):
    """Only the service trusts the registry, so a command that succeeds has trusted the gate."""
    async with private_service(
        tmp_path_factory.mktemp("toolchains"),
        WORKCELL_EGRESS_PRIVATE_ADDRESSES="127.0.0.1",
        SSL_CERT_FILE=registry.folder / "ca.pem",
    ) as (_, stub):
        yield stub


def sandbox(stub, url):
    central = f"<repositories><repository><id>central</id><url>{url}</url></repository>"
    pom = POM.format(f"<parent>{PARENT}</parent><artifactId>a</artifactId>{central}</repositories>")
    crate = CRATE.format("a") + f'[dependencies]\ntiny = {{git = "{url}/repo/.git"}}'
    tree = {"Get.java": JAVA, "pom.xml": pom.encode(), "Cargo.toml": crate.encode()}
    env = THROUGH_THE_GATE | {"URL": url, "DOTTED": url.replace("localhost", "localhost.")}
    return new_workspace(stub, tree, image=IMAGE, env=env)


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_client_trusts_the_gate(gated, registry, client):
    command, shown = CLIENTS[client]
    async with sandbox(gated, registry.url) as box:
        assert shown in await box.sh(command, **SET_UP)


async def test_java_trusts_the_operators_authority_through_a_plain_tunnel(registry, tmp_path):
    async with (
        private_service(tmp_path, **registry.settings) as (_, stub),
        sandbox(stub, registry.url) as box,
    ):
        assert "openopen" in await box.sh("java Get.java $URL/open", allowed_hosts=["localhost"])
