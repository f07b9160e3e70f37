"""Client identification for Wikimedia's sites, as its User-Agent policy requires.

The contact must be the operator's. Wikimedia counts requests by contact, so a default contact
would make all installations share one rate limit.
"""

import re
from functools import cache
lazy from importlib.metadata import version

from yarl import URL

from outlast.core.text import truncate_to_line
from outlast.system.settings import get_setting

_HOSTS = re.compile(
    r"(.+\.)?(wiki(pedia|media|data|books|news|quote|source|versity|voyage|functions)"
    r"|wiktionary|mediawiki)\.org\.?"
)


def is_wikimedia(url: URL) -> bool:
    return bool(_HOSTS.fullmatch(url.raw_host or ""))


@cache
def _format_user_agent(contact: str | None) -> str:
    comment = truncate_to_line(contact or "an LLM agent's research tool")
    return f"OutlastBot/{version('outlast')} ({comment}) aiohttp/{version('aiohttp')}"


def get_user_agent() -> str:
    return _format_user_agent(get_setting("OUTLAST_CONTACT"))


def get_rate_limit_hint() -> str:
    """Return the sentence to append to an HTTP 429 error, or "" if OUTLAST_CONTACT is set."""
    if get_setting("OUTLAST_CONTACT"):
        return ""
    return (
        " Wikimedia throttles clients that name no contact. The user can raise the limit by "
        "setting OUTLAST_CONTACT to their email address or website URL."
    )
