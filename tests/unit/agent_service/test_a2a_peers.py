"""The operator's file of A2A peers."""

import json

import pytest

from agent_service.settings.a2a_peers import read_peers
from workcell.errors import ConfigurationError

URL = {"url": "https://example.com"}


def test_the_file_is_read_as_people_save_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PEER_TOKEN", "t0ken-for-the-peer\n")
    text = """{"peers": {
      // A comment, and trailing commas.
      "2nd opinion": {"url": "https://example.com/", "disabled": false, "tenants": ["acme"],
                      "headers": {"Authorization": "Bearer ${PEER_TOKEN}", "X-Team": "platforms"}},

      "old": {"url": "${UNSET_HERE}", "disabled": true},
    }}"""
    (path := tmp_path / "peers.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    [(name, peer)] = read_peers(path).items()

    assert (name, peer.url) == ("a2a_2nd_opinion", "https://example.com")
    assert peer.secrets() == ["t0ken-for-the-peer"]
    assert peer.serves("acme") and not peer.serves("globex")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, "url: Field required"),
        ({"url": "example.com"}, "http or https"),
        ({"url": "https://me:hunter2222@example.com"}, "no password"),
        (URL | {"endpoint": "/rpc"}, "endpoint.*http or https"),
        (URL | {"tenant": ["acme"]}, "tenant: Extra"),
        (URL | {"headers": {"Authorization": "hunter2222\nmore"}}, "one line"),
    ],
)
def test_a_bad_entry_is_refused_with_its_cause_and_without_its_secret(tmp_path, entry, cause):
    (path := tmp_path / "peers.json").write_text(json.dumps({"peers": {"a": entry}}))

    with pytest.raises(ConfigurationError, match=f"A2A_PEERS_PATH.*peer 'a'.*{cause}") as caught:
        read_peers(path)
    assert "hunter2222" not in str(caught.value)
