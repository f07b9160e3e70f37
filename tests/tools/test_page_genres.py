"""Content selection for threads, articles and listings."""

import pytest

from outlast.tools.extraction import page_markdown

THREAD_URL = "https://example.com/threads/otters.123/"
STORY = '<script type="application/ld+json">{"@type": "NewsArticle"}</script>'
ARTICLE = '<meta property="og:type" content="article">'


def build_prose(subject, paragraph_count=1):
    sentence = (
        "is described here in a sentence that is as long as those in a real text usually are."
    )
    return "".join(f"<p>{subject} {index} {sentence}</p>" for index in range(paragraph_count))


def build_cards(count, extra=""):
    card = "<div><h3><a href=/item/{0}>The headline of item {0}</a></h3>" + extra + "</div>"
    return f"<div>{''.join(card.format(index) for index in range(count))}</div>"


def build_post(index, message, extra=""):
    return f"""<div class=post><aside><a href=/u/{index % 2}>U</a>
        <a class=username href=/u/{index % 2}>user{index % 2}</a>
        <dl><dt>NOISE<dd>4,726</dl></aside>
        <div><time>May {index + 1}, 10:00</time><span class=score>{index} points</span>
        <div class=text>{message}</div>{extra}<a href=/reply/{index}>NOISE</a></div></div>"""


def render_markdown(body, head="", url="https://example.com/page"):
    return page_markdown(f"<head>{head}</head><body>{body}</body>".encode(), url)


@pytest.mark.parametrize("head", ["", ARTICLE])
def test_thread_keeps_each_author_date_and_message(head):
    messages = [build_prose(f"Message{index}", 2) for index in range(7)] + ["No."]
    posts = "".join(build_post(index, message) for index, message in enumerate(messages))
    similar = "<ul><li><a href=/threads/9>NOISE</a></ul>"
    text = render_markdown(
        f"<h1>Otters</h1><div id=comments>{posts}{similar}</div>", head, THREAD_URL
    )
    assert "NOISE" not in text
    assert text.count("[user0]") == text.count("[user1]") == 4
    assert all(f"May {n + 1}, 10:00 {n} points" in text for n in range(8))
    assert "Message6 1" in text and text.endswith("No.")


def test_thread_keeps_comments_on_a_post():
    comments = "<ul class=comments><li>Outdated since 2.0.</ul>"
    posts = "".join(
        build_post(index, build_prose(f"Answer{index}", 3), comments) for index in range(2)
    )
    assert render_markdown(posts, url=THREAD_URL).count("Outdated since 2.0.") == 2


def test_only_a_quotation_of_an_earlier_post_is_shortened():
    quotes = f"<blockquote>{build_prose('First', 3)}</blockquote>"
    quotes += f"<blockquote>{build_prose('Manual', 3)}</blockquote>"
    posts = build_post(0, build_prose("First", 6)) + build_post(1, quotes + build_prose("Reply", 4))
    text = render_markdown(posts, url=THREAD_URL)
    assert (text.count("First 0"), text.count("First 2"), text.count("Manual 2")) == (2, 1, 1)


def test_dated_listing_at_a_forum_url_keeps_its_links():
    extra = "<a class=author href=/u/1>Ann</a><time>10:00</time>"
    extra += f"<div class=text>{build_prose('Summary')}</div>"
    assert render_markdown(build_cards(6, extra), url=THREAD_URL).count("example.com/item/") == 6


def test_short_story_is_found_beside_other_stories():
    others = "".join(
        f"<article>{build_prose('NOISE' + str(index), 4)}</article>" for index in range(5)
    )
    text = render_markdown(
        f"<article><h1>News</h1>{build_prose('Story', 5)}</article>{others}", STORY
    )
    assert "Story 4" in text and "NOISE" not in text
    text = render_markdown(
        f"<h1>News</h1><div>{build_prose('Story', 2)}</div>{build_cards(30)}", STORY
    )
    assert "Story 1" in text and "headline" not in text


def test_live_blog_keeps_its_entries():
    entries = "".join(f"<article>{build_prose(f'Entry{index}', 4)}</article>" for index in range(5))
    head = STORY + STORY.replace("NewsArticle", "LiveBlogPosting")
    text = render_markdown(
        f"<article><h1>Live</h1>{build_prose('Summary', 5)}</article>{entries}", head
    )
    assert "Summary 0" in text and "Entry4 3" in text


def test_long_article_without_metadata_is_found_beside_teasers():
    essay = f"<h1>Essay</h1><div>{build_prose('Essay', 25)}</div>"
    text = render_markdown(f"<article>{essay}</article>{build_cards(200)}")
    assert "Essay 24" in text and "headline" not in text
    # Without an <article>, the page may be a listing.
    assert render_markdown(essay + build_cards(200)).count("example.com/item/") == 200


def test_lower_heading_serves_as_the_title():
    body = f"<h2>Otters return</h2>{build_prose('Text')}"
    assert render_markdown(body, "<title>Otters return | Paper</title>").startswith(
        "## Otters return\n\nText"
    )


def test_repeated_controls_are_dropped_but_not_data_or_the_only_link():
    controls = (
        "<a href=?add-to-cart={0}>NOISE</a><label for=c{0}>NOISE</label><a href=/item/{0}>NOISE</a>"
    )
    data = "<label>In stock</label><a href=/buy/{0}>Buy at the shop</a>"
    text = render_markdown(build_cards(4, controls + data))
    assert "NOISE" not in text
    assert text.count("In stock") == text.count("example.com/buy/") == 4


def test_copied_cards_are_dropped_but_not_a_shared_description():
    cards = build_cards(3, build_prose("Shared"))
    text = render_markdown(cards + cards)
    assert text.count("example.com/item/") == text.count("Shared 0") == 3


@pytest.mark.parametrize(
    "attributes",
    [
        "id=block-58f8c46f-0ad8",
        "class='main sidebar-enabled--false'",
        "class='carousel dark-nav-buttons'",
        "role=region aria-labelledby=title aria-hidden=true",
    ],
)
def test_misleading_attributes_do_not_drop_a_section(attributes):
    body = f"<div {attributes}>{build_prose('Section', 2)}</div>{build_prose('Other', 9)}"
    assert "Section 1" in render_markdown(body)


def test_pictures_and_breaks_leave_no_empty_lines_except_in_code():
    item = "<li><div><img src=a.png></div><p>Item</p><div><img src=b.png></div>"
    text = render_markdown(f"<ul>{item * 2}</ul><p>a<br><br><br>b</p><pre>x\n\n\n\\\n- \n  y</pre>")
    assert text == "- Item\n\n- Item\n\na  \n\nb\n\n```\nx\n\n\n\\\n- \n  y\n```"
