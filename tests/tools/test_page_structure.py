import re

import pytest
from bs4 import BeautifulSoup, Comment

from outlast.core.errors import ToolError
from outlast.tools.extraction import build_html_outline

URL = "https://example.com/shop"
ITEM = '<li class="item" id="item-{0}"><a href="/p/{0}">Product {0}</a>{1}</li>'
ITEMS = "".join(ITEM.format(n, "<b class=sale>Sale</b>" * (n == 40)) for n in range(1, 101))
LONG_NAME = "ProductGrid_container__with_a_very_long_generated_name_1a2b3c"
SHOP = f"""<!doctype html><html><head><title>Shop</title><style>p {{ color: red }}</style></head>
<body><div id="page" style="margin: 0" onclick="go()"><script>secret()</script>
<iframe src="/ad"></iframe><p class="md:w-1/2 {LONG_NAME}">Hello &lt;b&gt;</p>
<ul class="items">{ITEMS}</ul>
<table id="bare">{"<tr>" + "<td>cell</td>" * 8 + "</tr>"}</table>
<table id="full"><tbody><tr><td>cell</td></tr></tbody></table></div></body></html>""".encode()


def test_outline_has_names_and_no_scripts_or_styles():
    outline = build_html_outline(SHOP, URL)
    assert '<div id="page">' in outline
    assert f'<p class="{LONG_NAME} …">Hello &lt;b&gt;</p>' in outline
    assert not re.search("script|secret|style|color|iframe|onclick", outline)


def test_repeated_siblings_are_omitted_except_distinct_ones_the_last_and_columns():
    outline = build_html_outline(SHOP, URL)
    assert re.findall(r'id="item-(\d+)"', outline) == ["1", "2", "3", "40", "100"]
    assert "36 more li.item" in outline
    assert outline.count("<td>") == 9


def test_a_tbody_is_shown_only_where_the_source_has_one():
    outline = build_html_outline(SHOP, URL)
    assert '<table id="bare">\n<tr>' in outline
    assert '<table id="full">\n<tbody>' in outline


@pytest.mark.parametrize("parser", ["html.parser", "lxml"])
def test_selector_for_every_rendered_element_matches_the_source(parser):
    source = BeautifulSoup(SHOP, parser)
    outline = BeautifulSoup(build_html_outline(SHOP, URL), "html.parser")
    paths, positions = {id(outline.body): "body"}, {}
    for element in outline.body.find_all():
        before = next((node for node in element.previous_siblings if str(node).strip()), None)
        position_hint = isinstance(before, Comment) and re.search(r"nth-child\((\d+)\)", before)
        parent = id(element.parent)
        positions[parent] = int(position_hint[1]) if position_hint else positions.get(parent, 0) + 1
        names = "".join(f".{name}" for name in element.get("class", []) if name != "…")
        path = f"{paths[parent]} > {element.name}{names}:nth-child({positions[parent]})"
        paths[id(element)] = path
        (match,) = source.select(path)
        assert (match.get("id"), match.get("href")) == (element.get("id"), element.get("href"))
    assert len(paths) > 25


@pytest.mark.parametrize(
    "selector",
    [
        "li.item > a",
        "#bare > tr",
        "#bare tbody",
        "#page > :nth-child(3)",
        "li:has(.sale)",
        "script",
    ],
)
def test_match_count_equals_that_of_other_parsers(selector):
    count = int(build_html_outline(SHOP, URL, selector).split()[0])
    for parser in ("html.parser", "lxml"):
        assert count == len(BeautifulSoup(SHOP, parser).select(selector))


def test_matches_are_shown():
    outline = build_html_outline(SHOP, URL, "li:has(.sale) a")
    assert outline.startswith("1 element matches")
    assert '<a href="/p/40">Product 40</a>' in outline


def test_selector_returns_script_content():
    data = '{"name": "' + "long " * 100 + '", "price": "<5"}'
    html = f"<script type=application/ld+json>{data}</script>".encode()
    assert data in build_html_outline(html, URL, "script[type*=json]")


@pytest.mark.parametrize("selector", ["li[", "//li", "a::text", "a\x00["])
def test_invalid_selector_is_rejected(selector):
    with pytest.raises(ToolError, match="is not a CSS selector"):
        build_html_outline(SHOP, URL, selector)


def test_unclosed_tags_cause_a_warning():
    assert "left open" in build_html_outline(b"<ul><li>a<li>b</ul>", URL)
    assert "left open" not in build_html_outline(SHOP, URL)


def build_class_name(number):
    return "".join(chr(97 + int(digit)) for digit in str(number))


@pytest.mark.parametrize("limit", [2_000, 20_000])
def test_large_page_is_condensed_and_includes_its_end(limit):
    sections = "".join(
        f"<div class={build_class_name(n)}><p>Text {n}</p></div>" for n in range(5000)
    )
    html = f"<div id=top>{sections}</div><ul id=results>{ITEMS}</ul>".encode()
    outline = build_html_outline(html, URL, limit=limit)
    assert len(outline) <= limit
    assert '<a href="/p/1">Product 1</a>' in outline
    assert outline.count("<div") == outline.count("</div>")


def test_items_are_expanded_before_menus_under_a_small_limit():
    menus = "".join(
        f"<ul class={build_class_name(n)}><li><a href=/>Long entry</a></ul>" for n in range(300)
    )
    card = "<li class='card {0}'><div><div><h3>Name</h3><p><b class=price>5</b></div></div></li>"
    cards = "".join(card.format(build_class_name(n)) for n in range(20))
    outline = build_html_outline(f"<nav>{menus}</nav><ol>{cards}</ol>".encode(), URL, limit=2000)
    assert '<b class="price">5</b>' in outline


@pytest.mark.parametrize("selector", [None, "div"])
@pytest.mark.parametrize(
    "html", ["<div>" * 5000, f"<div id={'x' * 50_000}>", "<div>" + "a<br>" * 9000, ""], ids=range(4)
)
def test_output_never_exceeds_the_limit(html, selector):
    assert len(build_html_outline(html.encode(), URL, selector, limit=3000)) <= 3000
