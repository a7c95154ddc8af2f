from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.workspace.fetching.remote import FetchError, web_url

PARENT = "http://forge.test:8080/team/app.git"


@pytest.mark.parametrize(
    ("named", "url"),
    [
        ("../lib.git", "http://forge.test:8080/team/lib.git"),
        ("../../other/lib/", "http://forge.test:8080/other/lib"),
        ("./lib", f"{PARENT}/lib"),
        ("git@forge.test:team/lib.git", "http://forge.test:8080/team/lib.git"),
        ("ssh://git@other.test:2222/lib", "https://other.test/lib"),
        ("git://other.test/lib", "https://other.test/lib"),
        ("https://other.test/lib", "https://other.test/lib"),
    ],
)
def test_a_submodule_is_fetched_over_http(named, url):
    assert web_url(named, PARENT) == url


@pytest.mark.parametrize("named", ["/srv/lib", "file:///srv/lib", "ext::sh -c id", "--help", ""])
def test_any_other_url_is_refused(named):
    with pytest.raises(FetchError, match="not http"):
        web_url(named, PARENT)


@given(st.lists(st.sampled_from([*"a:/@.-[ ", "../", "ssh://", "file://", "::"])).map("".join))
def test_no_url_leads_to_another_transport(named):
    with suppress(FetchError):
        assert web_url(named, PARENT).startswith(("http://", "https://"))
