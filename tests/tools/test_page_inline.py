"""Markup must not merge two words or numbers, nor split one."""

import re
from itertools import product

import pytest

from outlast.tools.extraction import build_excerpt, page_markdown


def render_markdown(html):
    return page_markdown(html.encode(), "https://example.com/")


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("10<sup>4</sup> cells", "10^4 cells"),
        ("10<sup>-4</sup>, 2<sup>n+1</sup>", "10^-4, 2^{n+1}"),
        ("2<sup>2<sup>n</sup></sup>", "2^{2^n}"),
        ("<b>10<sup>4</sup></b>5", "**10^{4}**5"),
        ("H<sub>2</sub>O, CO<sub>2</sub>, 101<sub>2</sub>", "H_{2}O, CO_2, 101_2"),
        ("<sup>14</sup>C", "^{14}C"),
        ("<code>2<sup>31</sup></code>", "`2^31`"),
        ("10<span style='vertical-align: super'>4</span>", "10^4"),
        ("21<sup>st</sup>, Acme<sup>®</sup>, 18<sup>*</sup>", "21st, Acme®, 18*"),
        ("18<sup><a href=#n2>2</a></sup>", "18[2]"),
        ("18<a href=#n2><sup>2</sup></a>", "18[2]"),
        ("18<a href=#n2>2</a>, see <a href=#n3>3</a>", "18[2], see 3"),
        ("18<sup class=reference><a href=#n2>[2]</a></sup>", "18[2]"),
        ("18<sup><a href=/notes#2>2</a></sup>", "18[[2](https://example.com/notes#2)]"),
        ("1<sup>1</sup>&frasl;<sub>2</sub> cups", "1 1\N{FRACTION SLASH}2 cups"),
        ("2<sup>a+b</sup>/<sub>4</sub>", "2 (a+b)/4"),
        ("1<span class=frac><span>3</span>/<span>4</span></span>", "1 3/4"),
        ("<del>$20</del><ins>$15</ins>", "~~$20~~ $15"),
        ("<span style='text-decoration:line-through'>20</span>15", "~~20~~ 15"),
        ("<span>20 €</span><span>15 €</span>", "20 € 15 €"),
        ("<span>$</span><span>18</span><span class=cents>99</span>", "$18 99"),
        ("<span>18</span><span>-20%</span>", "18 -20%"),
        ("<ruby>漢<rp>(</rp><rt>kan</rt><rp>)</rp>字<rt>ji</rt></ruby>", "漢字(kan ji)"),
        ("<math><mn>3</mn><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", r"$3 \frac{1}{2}$"),
        ("<math><msup><mn>10</mn><mn>4</mn></msup></math>", "$10^{4}$"),
        ("<math><mroot><mn>8</mn><mn>3</mn></mroot></math>", r"$\sqrt[3]{8}$"),
        ("<math><msqrt><mi>x</mi><mo>+</mo><mn>1</mn></msqrt></math>", r"$\sqrt{x + 1}$"),
        ("18.<span class=footnote>2</span>", "18. 2"),
        ("18,<span class=note-ref>2</span> and", "18, 2 and"),
        ("18.<small>2</small>, 18.<small>12</small>", "18. 2, 18. 12"),
        ("18<u class=fn>2</u>", "18 2"),
        ("10<i style='vertical-align:super'>4</i>", "10^4"),
        ("<span class=c1>18</span><span class=c2>2</span>", "18 2"),
        ("<span lang=en>18</span><span lang=en style='font-size:7pt'>2</span>", "18 2"),
        ("<span class=highlight>18</span><span class=cents>99</span>", "18 99"),
        ("18<span aria-hidden=true>·</span>99", "18 99"),
        ("<span>Red</span><span>Blue</span>", "Red Blue"),
        ("Inbox<span class=count>3</span>", "Inbox 3"),
        ("<span class=badge>new</span><span class=badge>sale</span>", "new sale"),
        ("<span class=flex><span>new</span><span>sale</span></span>", "new sale"),
        ("<a href=#a>one</a><a href=#b>two</a>", "one two"),
        ("<kbd>Ctrl</kbd><kbd>C</kbd>", "`Ctrl` `C`"),
        ("one<b> </b>two<i class=icon></i>three\ue001four", "one two three four"),
        ("one<span aria-hidden=true>·</span>two<button>+</button>three", "one two three"),
    ],
)
def test_markup_does_not_merge_text(html, expected):
    assert render_markdown(f"<p>{html}</p>") == expected


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("un<em>believ</em>able", "unbelievable"),
        ("<b>W</b>orld <strong>H</strong>TML", "World HTML"),
        ("<b>un</b><i>done</i>", "undone"),
        ("<span class=dropcap>O</span>nce", "Once"),
        ("<span class=c1>docu</span><span class=c2>ment</span>", "document"),
        ("data<wbr>base, 1<mark>23</mark>4", "database, 1234"),
        ("<span>1</span><span>,</span><span>299</span><span>.50</span>", "1,299.50"),
        ("<span>5</span><span>%</span>, <span>5</span><span>€</span>", "5%, 5€"),
        ("me<span hidden>spam</span>@example.com", "me@example.com"),
        (
            "<span lang=EN-US>$1</span><span lang=EN-US>,2</span><span lang=EN-US>50</span>",
            "$1,250",
        ),
        ("20<span style='mso-bidi-font-weight:bold'>27</span>", "2027"),
        ("<span class=c1>1</span><span class=c1>500</span>", "1500"),
        ("<span class=highlight>19</span>84", "1984"),
        ("$18<span aria-hidden=true>.</span>99", "$18.99"),
        ("<span>$18<span aria-hidden=true>.</span></span><span class=frac>99</span>", "$18.99"),
        ("$18.<small>99</small> or 18,<small>99</small> €", "$18.99 or 18,99 €"),
        ("20<!-- -->27", "2027"),
        ("<code><span>x</span><span>1</span></code>", "`x1`"),
        ("<code>int</code>s and <b>bold</b>.", "`int`s and **bold**."),
        ("これは<b>重要</b>です", "これは**重要**です"),
    ],
)
def test_markup_does_not_split_a_word(html, expected):
    assert render_markdown(f"<p>{html}</p>") == expected


def test_no_element_merges_two_numbers_in_any_context():
    tags = """span a small font time data label button sup sub s del ins code kbd q abbr output
        center legend div li x-price option meter"""
    templates = ["11<{0}>22</{0}>33", "<{0}>11</{0}><{0}>22</{0}>", "<b><{0}>11</{0}></b>22"]
    contexts = ["{}", "<p>{}", "<h2>{}", "<a href=/x>{}", "<table><tr><td>a<td>{}"]
    fragments = [template.format(tag) for tag, template in product(tags.split(), templates)]
    fragments += [
        f"11<{tag}></{tag}>22" for tag in ("img", "svg", "input", "select", "video", "br")
    ]
    for context, fragment in product(contexts, fragments):
        html = context.format(fragment)
        assert not re.search(r"\d{3}", render_markdown(html)), html


def test_copied_text_is_separated_too():
    heading = "<header><h1>Top 10<sup>2</sup><br>2027</h1></header><main>Text</main>"
    assert render_markdown(heading) == "# Top 10^2 2027\n\nText"
    table = "<table><tr><td rowspan=2>1<br>2<sup>3</sup><td>a<tr><td>b</table>"
    assert render_markdown(table).endswith("| 1 2^3 | b |")


def test_question_finds_a_term_with_a_subscript():
    filler = "<p>" + "Nothing of interest is in this sentence. " * 20
    text = render_markdown(f"{filler * 30}<p>It emits 7 tonnes of CO<sub>2</sub>.{filler * 30}")
    assert "7 tonnes" in build_excerpt(text, question="CO2")
