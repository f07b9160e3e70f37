import pytest

from outlast.tools.extraction import markdown, needs_browser, page_markdown

URL = "https://example.com/news/today.html"
STORY = '<meta property="og:type" content="article">'


def build_prose(subject, paragraph_count=5):
    sentence = "is told here at some length, in a sentence of the kind that real articles have."
    return "".join(
        f"<p>{subject} {index} {sentence} It {sentence}</p>" for index in range(paragraph_count)
    )


def build_cards(count):
    card = '<div class=card><h3><a href="/item/{0}">Headline {0}</a></h3><p>Summary {0}.</p></div>'
    return f"<div>{''.join(card.format(index) for index in range(count))}</div>"


def render_markdown(body, head=""):
    return page_markdown(f"<!doctype html><head>{head}</head><body>{body}</body>".encode(), URL)


def test_article_is_extracted_without_boilerplate():
    text = render_markdown(
        f"""<header><a href=/>NOISE</a></header><nav><a href=/a>NOISE</a></nav>
        <div class=cookie-banner>{build_prose("NOISE", 2)}</div>
        <div><h1>Otters return</h1><div class=byline>NOISE</div>
        <div class=body>{build_prose("Otter", 8)}<div class=shareButtons>NOISE</div></div>
        {build_cards(30)}<div id=comments>{build_prose("NOISE", 20)}</div></div>
        <aside>NOISE</aside><footer>NOISE</footer><script>NOISE</script><style>NOISE</style>""",
        f"<title>Otters return | The Paper</title>{STORY}",
    )
    assert text.startswith("# Otters return\n\nOtter 0 is told")
    assert "Otter 7" in text
    assert "NOISE" not in text
    assert "Headline" not in text


def test_article_in_several_containers_is_complete():
    text = render_markdown(
        f"<h1>T</h1><div><div class=part>{build_prose('First', 9)}</div></div>"
        "<div class=ad>NOISE</div>"
        f"<div><div class=part>{build_prose('Second', 2)}</div></div>",
        STORY,
    )
    assert "First 0" in text
    assert "Second 1" in text
    assert "NOISE" not in text


@pytest.mark.parametrize("head", ["", STORY])
def test_a_listing_keeps_its_links_beside_an_introduction(head):
    text = render_markdown(
        f"<h1>All posts</h1><div>{build_prose('Intro', 3)}</div>{build_cards(300)}", head
    )
    assert "[Headline 299](https://example.com/item/299)" in text


@pytest.mark.parametrize("head", ["", STORY])
def test_a_listing_keeps_its_links_above_a_long_text(head):
    links = "".join(
        f"<li><a href=/item/{index}>The product number {index}</a>" for index in range(60)
    )
    assert "/item/59" in render_markdown(
        f"<h1>Shoes</h1><ul>{links}</ul><div>{build_prose('Buy', 20)}</div>", head
    )


@pytest.mark.parametrize(
    "card",
    [
        "<header><a href=/item/{0}>Name</a></header><div class=card-footer>5 euros</div>",
        "<a href=/item/{0}><img alt=Name></a><p>5 euros</p>",
        "<p>5 euros</p><a href=/item/{0}><span class=sr-only>Name</span></a>",
    ],
)
def test_each_card_keeps_its_link_and_its_price(card):
    text = render_markdown("".join(f"<div>{card.format(index)}</div>" for index in range(5)))
    assert text.count("[Name](https://example.com/item/") == text.count("5 euros") == 5


@pytest.mark.parametrize("head", ["", "<meta property=og:type content=product>"])
def test_details_are_retained_beside_a_long_description(head):
    table = "<table><tr><th>Size<th>Weight<tr><td>L<td>2 kg</table>"
    description = f"<div>{build_prose('Description', 20)}</div>"
    assert "5 euros" in render_markdown(
        f"<div><h1>Kettle</h1><span>5 euros</span></div>{description}", head
    )
    assert "| L | 2 kg |" in render_markdown(f"{description}{table}", head)


def test_comments_are_retained_when_they_are_the_content():
    replies = "".join(
        f"<div class=comment>{build_prose(f'Reply{index}', 1)}</div>" for index in range(6)
    )
    assert "Reply5" in render_markdown(
        f"<h1>Help?</h1><div>{build_prose('Question', 3)}</div>{replies}"
    )


@pytest.mark.parametrize(
    "body",
    [
        "<div class='layout sidebar'>{}</div><p>End</p>",
        "<div class=menu>{}</div><p>End</p>",
        "<form>{}</form>",
        "<noscript>{}</noscript>",
        "<div style='display:none'><main>{}</main></div>",
        "<nav>{}</nav>",
        "<section id=cookies><h2>Cookies</h2>{}</section>" + build_prose("Other", 30),
        "<aside class=note>{}</aside>" + build_prose("Other", 30),
        "<div role=tabpanel hidden>{}</div>",
        "<div class='hidden md:block'>{}</div>",
    ],
    ids=lambda body: body[:30],
)
def test_content_survives_a_misleading_wrapper(body):
    assert "Content 4" in render_markdown(body.format(build_prose("Content")))


@pytest.mark.parametrize(
    "attribute",
    [
        "hidden",
        "aria-hidden=true",
        "style='color:red; DISPLAY : none'",
        "style='visibility:hidden'",
        "style='font-size:0px'",
        "style='opacity:0'",
        "style='position:absolute;left:-9999px'",
        "class=sr-only",
        "class=trap",
    ],
)
def test_hidden_text_is_dropped_regardless_of_length(attribute):
    body = f"<p>Seen</p><div {attribute}>{'Secret words. ' * 200}</div>"
    assert render_markdown(body, "<style>p{color:red} .trap{display:none}</style>") == "Seen"


def test_invisible_characters_are_dropped():
    assert render_markdown("<p>a\u200bb\U000e0041&nbsp;c</p>") == "ab c"


def test_price_with_a_screen_reader_copy_appears_once():
    assert (
        render_markdown("<p><span class=sr-only>5 euros</span><span aria-hidden=true>€5</span>")
        == "€5"
    )


@pytest.mark.parametrize(
    ("title", "body", "expected"),
    [
        ("Tab", "<p>Text</p>", "# Tab\n\nText"),
        ("Page - Site", "<h1>Page</h1><p>Text</p>", "# Page\n\nText"),
        ("Page - Site", "<header><h1>Site</h1></header><p>Text</p>", "# Page - Site\n\nText"),
        ("Tab", "<header><h1>Page</h1></header><main>Text</main>", "# Page\n\nText"),
    ],
)
def test_title_appears_once(title, body, expected):
    assert render_markdown(body, f"<title>{title}</title>") == expected


def test_links_are_absolute_and_honour_base():
    body = "<p><a href=b.html title=T>b</a> <a href='javascript:go()'>c</a> <a href=#d>d</a></p>"
    assert render_markdown(body) == "[b](https://example.com/news/b.html) c d"
    assert render_markdown(body, "<base href=/v2/>") == "[b](https://example.com/v2/b.html) c d"


def test_linked_card_keeps_its_block_structure():
    text = render_markdown("<a href=/x><h2>Name</h2><p>About</p></a>")
    assert text == "## [Name](https://example.com/x)\n\nAbout"


def test_code_is_kept_exactly_with_its_language():
    text = render_markdown(
        "<div class=highlight-python><table><tr><td class=linenos><pre>1\n2</pre><td><pre>x</pre>"
        "</table></div><div class=highlight-python><div><pre><span class=k>if</span><span class=w>"
        " </span>a_b &lt; 1:\n    <span class=comment># ``` *x*</span></pre></div></div>"
    )
    assert text == "```\nx\n```\n\n````python\nif a_b < 1:\n    # ``` *x*\n````"


def test_formulas_are_kept_as_tex():
    formula = "<math><annotation encoding=application/x-tex>x^2</annotation></math>"
    assert (
        render_markdown(f"<p>So <span class=katex>{formula}<i aria-hidden=true>x2</i></span>")
        == "So $x^2$"
    )


def test_every_value_stays_in_its_column():
    text = render_markdown(
        """<table><tr><th colspan=2>Who<th class=share>Share
        <tr><td rowspan=2>A|B<td aria-hidden=true>x<td class=share>1
        <tr><td><img alt=yes><td>2<tr><td>C</table>"""
    )
    assert [[cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines()] == [
        ["Who", "", "Share"],
        ["---", "---", "---"],
        ["A\\|B", "", "1"],
        ["A\\|B", "yes", "2"],
        ["C", "", ""],
    ]


def test_layout_table_is_not_rendered_as_a_grid():
    inner = "<table><tr><th>a<th>b<tr><td>1<td>2</table>"
    text = render_markdown(f"<table><tr><td><h1>Title</h1><p>Text</p>{inner}<td>Side</table>")
    assert text == "# Title\n\nText\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n\nSide"


def test_cell_spans_do_not_inflate_the_output():
    html = "<table>" + "<tr><td colspan=999 rowspan=999>a<td>b" * 500
    assert len(render_markdown(html)) < len(html)


@pytest.mark.parametrize(
    ("html", "charset"),
    [
        ("<p>Привет".encode("cp1251"), "windows-1251"),
        ("<meta charset=koi8-r><p>Привет".encode("koi8-r"), None),
        ("<meta charset=latin1><p>Привет".encode(), "utf-8"),
        ("<p>Привет".encode("utf-16"), None),
        ("<p>Привет".encode(), "no-such-charset"),
    ],
)
def test_charset_is_detected(html, charset):
    assert page_markdown(html, URL, charset) == "Привет"


@pytest.mark.parametrize(
    "html",
    [b"<frameset><frame src=/in></frameset>", b"<meta http-equiv=refresh content='0;url=/in'>"],
)
def test_frame_or_refresh_page_yields_its_target_link(html):
    assert "(https://example.com/in)" in page_markdown(html, URL)


def test_link_resolution_with_a_long_base_url_is_bounded(monkeypatch):
    monkeypatch.setattr(markdown, "_MAX_RESOLVED_LENGTH", 10_000)
    text = render_markdown("<a href=x>Link</a> " * 500, f"<base href='/{'a' * 1000}/'>")
    assert text.count("[Link]") == 500 and "a/x)" in text and len(text) < 20_000


def test_refresh_to_an_invalid_url_is_ignored():
    assert (
        render_markdown("Moved.", "<meta http-equiv=refresh content='0;url=http://['>") == "Moved."
    )


@pytest.mark.parametrize("tag", ["div", "b", "ul><li", "table><tr><td", "blockquote", "nav", "h1"])
def test_deeply_nested_text_is_extracted(tag):
    assert "bottom" in render_markdown(f"<{tag}>" * 5000 + "bottom")


def test_invalid_link_url_keeps_its_text():
    assert "text" in render_markdown("<a href='http://[oops'>text</a>", "<base href='http://[no'>")


def test_empty_page_yields_empty_text():
    assert page_markdown(b"", URL) == ""


SCRIPT_TAG = "<script src=app.js></script>"


@pytest.mark.parametrize(
    "body",
    [
        f"<div id=root></div>{SCRIPT_TAG}",
        f"<nav>{'Menu ' * 500}</nav><p>{'We use cookies. ' * 30}</p><main></main>{SCRIPT_TAG}",
        f"<noscript>Please enable JavaScript.</noscript><h1>Shop</h1>{SCRIPT_TAG}",
        f"<h1>Shop</h1><div id=app>Loading…</div>{SCRIPT_TAG}",
        f"<h1>Prices</h1><ul id=prices></ul>{SCRIPT_TAG}",
        "<h1>Quotes</h1><script>document.write('<p>One</p>')</script>",
        f"{build_prose('Intro', 2)}<p id=x></p>"
        "<script>fetch('/a').then(a => $('#x').html(a))</script>",
    ],
    ids=range(7),
)
def test_script_rendered_pages_need_a_browser(body):
    assert needs_browser(body.encode())


@pytest.mark.parametrize(
    "body",
    [
        "",
        "<div id=root></div>",
        f"<h1>Hello</h1><p>It works.</p>{SCRIPT_TAG}",
        "<div id=root></div><script type=application/ld+json>{}</script>",
        f"<div id=root>{build_prose('Rendered', 2)}</div><div id=modal-root></div>{SCRIPT_TAG}",
        f"{build_prose('Post', 2)}<noscript>Enable JavaScript to comment.</noscript>{SCRIPT_TAG}",
        f"<div id=app></div><noscript>{build_prose('Fallback')}</noscript>{SCRIPT_TAG}",
    ],
    ids=range(7),
)
def test_short_static_pages_need_no_browser(body):
    assert not needs_browser(body.encode())


INTRODUCTION = "<div><p>" + "These are the things that we have gathered for you this year. " * 20


@pytest.mark.parametrize(
    ("before", "item", "expected"),
    [
        (f"{INTRODUCTION}</div><ul>", "<li><a href={url}>{name}</a>", "- [{name}]({url})"),
        ("", "<p class=slick-slide aria-hidden=true><a href={url}>{name}</a>", "[{name}]({url})"),
        ("", "<div><a href={url}></a><h3>{name}</h3><a href=/x>Tag</a></div>", "# [{name}]({url})"),
        ("", "<p><code><a href={url}>{name}</a></code>", "[`{name}`]({url})"),
    ],
    ids=["under a long text", "in slides", "overlaid", "in code"],
)
def test_each_item_of_a_listing_keeps_its_link(before, item, expected):
    items = [
        {"url": f"https://example.com/{index}", "name": f"Item number {index} of the list"}
        for index in range(8)
    ]
    html = f"<main><h1>Things</h1>{before}{''.join(item.format(**values) for values in items)}"
    lines = page_markdown(html.encode(), "https://example.com/").splitlines()
    for values in items:
        (line,) = [line for line in lines if expected.format(**values) in line]
        assert line.count("](https://example.com/") == 1


def test_directory_index_keeps_its_links_and_lines():
    rows = "".join(
        f"<a href=a%20{index}.zip>a {index}.zip</a>   2020-01-01  5k\n" for index in range(3)
    )
    lines = render_markdown(f"<pre><a href=../>../</a>\n{rows}</pre>").splitlines()
    assert [line.strip() for line in lines[1:]] == [
        f"[a {index}.zip](https://example.com/news/a%20{index}.zip) 2020-01-01 5k"
        for index in range(3)
    ]


def test_code_with_links_to_its_names_stays_code():
    html = b"<pre>x = <a href=/doc/load>load</a>()\n<a href=/doc/save>save</a>(x)</pre>"
    assert page_markdown(html, "https://example.com/") == "```\nx = load()\nsave(x)\n```"


def test_a_signature_is_dropped_from_a_thread_but_not_from_a_manual():
    body = f"<div>{build_prose('Post', 2)}<div class=signature>def greet(name)</div></div>" * 3
    thread = '<meta itemtype="https://schema.org/DiscussionForumPosting">'
    assert "Post 1" in render_markdown(body, thread) and "greet" not in render_markdown(
        body, thread
    )
    assert "greet" in render_markdown(body)
