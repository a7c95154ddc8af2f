"""The text of a fetched page. Some markup and some charsets take minutes, so call it isolated."""

import re
import warnings

import httpx

_TEXT_TYPE = re.compile(r"text/|.*(json|xml|yaml|toml|javascript|x-sh$)")


def page_text(body: bytes, content_type: str, url: str) -> str | None:
    """None if the body is not text."""
    kind = content_type.partition(";")[0].strip().lower()
    response = httpx.Response(200, headers={"content-type": content_type}, content=body)
    if "html" in kind:
        # With no charset in the header, the page's own counts.
        return _main_text(response.text if response.charset_encoding else body, url)
    unlabelled = kind in ("", "application/octet-stream") and b"\0" not in body
    return response.text if unlabelled or _TEXT_TYPE.match(kind) else None


def _main_text(html: str | bytes, url: str) -> str:
    # Its import warns of a proxy library that only its own downloads would use.
    warnings.filterwarnings("ignore", module="urllib3.contrib.socks")
    import trafilatura

    text = trafilatura.extract(
        html, url=url, output_format="markdown", include_links=True, favor_recall=True
    )
    return text or trafilatura.html2txt(html)
