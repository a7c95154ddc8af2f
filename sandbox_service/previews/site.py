"""The domain that previews are under, and whether browsers keep them apart there.

Cookies ignore ports, and a page can set one for any parent domain short of a public suffix. So
previews are apart only if each is a site of its own: one label directly under a public suffix.
Browsers count `localhost`, like any top-level name, as such a suffix.
"""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from sandbox_service.settings import SandboxSettings
from workcell.errors import ConfigurationError
from workcell.settings import read_environment

_URL = re.compile(r"(https?)://\*\.((?:[a-z0-9-]+\.)*[a-z][a-z0-9-]*)(:\d{1,5})?/?")
_HOST = re.compile(r"([^.]*)\.([^:]*)(?::[0-9]{1,5})?")


@dataclass(frozen=True)
class Site:
    scheme: str
    domain: str
    port: str
    """As a URL has it, with its colon, or empty."""

    def url_of(self, label: str) -> str:
        return f"{self.scheme}://{label}.{self.domain}{self.port}/"

    def label_in(self, host_header: str) -> str:
        """Empty for a host of another domain. The app builds its URLs from the same header."""
        host = _HOST.fullmatch(host_header.lower())
        return host[1] if host and host[2] == self.domain else ""


def configured_site(settings: SandboxSettings) -> Site | None:
    """None if the operator has named none. It reads files, so call it before the event loop."""
    if not settings.preview_url:
        return None
    if not (match := _URL.fullmatch(settings.preview_url.lower())):
        raise ConfigurationError(
            "WORKCELL_PREVIEW_URL must be a scheme and a wildcard host, with an optional port, "
            "such as https://*.example-previews.net."
        )
    if not settings.preview_address:
        raise ConfigurationError(
            "WORKCELL_PREVIEW_URL needs WORKCELL_PREVIEW_ADDRESS, the HOST:PORT that it leads to."
        )
    site = Site(match[1], match[2], match[3] or "")
    _check_isolation(site.domain, settings)
    return site


def _check_isolation(domain: str, settings: SandboxSettings) -> None:
    from publicsuffixlist import PublicSuffixList

    site_of = PublicSuffixList().privatesuffix
    if not (shared := site_of(domain)):
        return
    api_url = read_environment().get("WORKCELL_HTTP_PUBLIC_URL", "")
    if site_of(urlsplit(api_url).hostname or "") == shared:
        raise ConfigurationError(
            f"WORKCELL_PREVIEW_URL and WORKCELL_HTTP_PUBLIC_URL are both under {shared}, so a "
            "preview could set the API's cookies. Give previews a domain of their own."
        )
    if not settings.preview_shared_site:
        raise ConfigurationError(
            f"Previews under {domain} could set cookies for each other, and for all of {shared}. "
            "In WORKCELL_PREVIEW_URL, use a domain on the Public Suffix List. Or accept that, for "
            "a domain that serves nothing else, with WORKCELL_PREVIEW_SHARED_SITE=1."
        )
