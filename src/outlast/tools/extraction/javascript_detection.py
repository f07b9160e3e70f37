"""Detection of pages that JavaScript renders, as opposed to pages that are merely short."""

import re

from outlast.tools.extraction.dom import Element, parse_page

_EXECUTABLE_SCRIPTS = (
    "script:is(:not([type]), [type=''], [type=module], [type*=script i], [type*=babel])"
)
_NON_CONTENT_ELEMENTS = "script, style, template, svg, nav, footer, body > header, [hidden]"
_MOUNT_POINTS = """main, [role=main], #root, #app, #__next, #__nuxt, #___gatsby, #svelte,
    #swagger-ui, app-root, redoc, [data-reactroot], [ng-view], [ui-view]"""
_CONTAINERS_WITH_ID = ":is(div, section, article, ul, ol, table, tbody, p, span, pre)[id]"

_PLACEHOLDER_TEXT = re.compile(
    r"\b(?:enable|requires?|needs?|turn on|without|activate)\b.{0,30}\bjavascript\b"
    r"|\bjavascript\b.{0,30}\b(?:required|disabled|enabled?)\b"
    r"|\b(?:loading|please wait|just a moment)\b ?(?:\w+ ?)?(?:\.\.|…|$)|\{\{.{1,60}\}\}",
    re.IGNORECASE,
)
_DOM_WRITE = re.compile(
    r"\.(?:innerHTML|textContent|innerText)\s*\+?=[^=]"
    r"|\.(?:append|appendChild|insertAdjacentHTML|insertRow|replaceChildren|html)\("
)
_NETWORK_REQUEST = re.compile(r"\bfetch\(|XMLHttpRequest|\.(?:ajax|getJSON)\(")


def _get_text(element: Element) -> str:
    return " ".join(" ".join(element.stripped_strings).split())


def _is_empty(element: Element) -> bool:
    text = _get_text(element)
    return not text or (len(text) < 100 and bool(_PLACEHOLDER_TEXT.search(text)))


def needs_browser(html: bytes) -> bool:
    """Return True if the page has no content until its JavaScript runs.

    The more text the page has, the stronger the evidence must be.
    """
    page = parse_page(html)
    scripts = page.select(_EXECUTABLE_SCRIPTS)
    body = page.select_one("body")
    if not scripts or body is None:
        return False
    code = "\n".join(script.text for script in scripts)
    body.remove(_NON_CONTENT_ELEMENTS)
    text_with_noscript = _get_text(body)
    if len(text_with_noscript) > 1500:
        return False
    body.remove("noscript")
    text_length = len(_get_text(body))
    if len(text_with_noscript) - text_length > 400:  # The <noscript> elements contain the content.
        return False
    mount_points = body.select(_MOUNT_POINTS)[:20]
    if not text_length or (mount_points and all(map(_is_empty, mount_points))):
        return True
    empty_ids = [
        str(container.attr("id"))
        for container in body.select(_CONTAINERS_WITH_ID)[:50]
        if _is_empty(container)
    ]
    references = (f"{prefix}{element_id}" for element_id in empty_ids for prefix in "'\"#")
    fills_container = _DOM_WRITE.search(code) and any(reference in code for reference in references)
    if fills_container and _NETWORK_REQUEST.search(code):
        return True
    if text_length < 200 and (
        fills_container or "document.write" in code or _PLACEHOLDER_TEXT.search(text_with_noscript)
    ):
        return True
    return text_length < 100 and bool(empty_ids) and any(script.attr("src") for script in scripts)
