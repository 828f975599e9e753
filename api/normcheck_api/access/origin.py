"""Where a request comes from. A browser sends whatever any page tells it to, with its cookies, to any address."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local(headers: Headers) -> bool:
    """Tell whether a request is addressed to this machine's loopback, and comes from no other site.

    A foreign Host is a name that was pointed at this machine; a foreign Origin is another site's page.
    """
    try:
        host = urlsplit(f"//{headers.get('host', '')}").hostname
    except ValueError:
        return False
    return is_loopback(host or "") and ("origin" not in headers or is_own_page(headers))


def names_a_page(headers: Headers) -> bool:
    """Tell whether a request names the page that sent it. Browsers do with every post, and other clients do not."""
    return "origin" in headers or "sec-fetch-site" in headers


def is_own_page(headers: Headers) -> bool:
    # Browsers send this header only to HTTPS and loopback. It holds even where a proxy rewrites Host.
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    return headers.get("origin", "").lower() in (
        f"{scheme}://{headers.get('host', '').lower()}" for scheme in ("http", "https")
    )
