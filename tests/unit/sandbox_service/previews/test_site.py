import os

import pytest

from sandbox_service.previews.site import configured_site
from sandbox_service.settings import SandboxSettings
from workcell.errors import ConfigurationError


@pytest.fixture(autouse=True)
def api_url(monkeypatch):
    monkeypatch.setenv("WORKCELL_ENV_FILE", os.devnull)
    monkeypatch.setenv("WORKCELL_HTTP_PUBLIC_URL", "https://api.example.co.uk")


def site(url, **settings):
    settings = {"preview_url": url, "preview_address": "127.0.0.1:0"} | settings
    return configured_site(SandboxSettings(**settings))


@pytest.mark.parametrize("url", ["http://*.localhost:50053", "https://*.github.io", "http://*.own"])
def test_a_public_suffix_is_accepted(url):
    assert site(url).url_of("a") == url.replace("*", "a") + "/"


@pytest.mark.parametrize("url", ["https://*.example.net", "http://*.previews.localhost"])
def test_a_domain_whose_previews_could_share_cookies_needs_the_operators_consent(url):
    with pytest.raises(ConfigurationError, match="could set cookies for each other"):
        site(url)
    assert site(url, preview_shared_site=True)


def test_the_apis_own_domain_is_refused_even_then():
    with pytest.raises(ConfigurationError, match="could set the API's cookies"):
        site("https://*.previews.example.co.uk", preview_shared_site=True)


@pytest.mark.parametrize(
    "url", ["https://example.net", "*.own", "http://*.own/path", "http://*-a.own", "http://*.1.2.3"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ConfigurationError, match="a wildcard host"):
        site(url)


def test_a_url_needs_an_address():
    with pytest.raises(ConfigurationError, match="needs WORKCELL_PREVIEW_ADDRESS"):
        site("http://*.own", preview_address=None)
