"""LaTeX in Markdown."""

import pytest

from outlast.server.rendering import render_markdown


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 and $10.",
        "From $5-$10, or US$3/US$4, or 5$ and 6$",
        "Set $HOME/$USER and ${A}:${B}",
        r"`$x$`, \$x\$ and a note \[1\]",
        "$$\nx",
        r"$\newcommand{\a}{x}\a$",
        "$" + "{" * 1900 + "}" * 1900 + "$",
    ],
)
def test_text_that_is_not_a_valid_formula_stays_text(text):
    assert "<math" not in render_markdown(text)


@pytest.mark.parametrize(
    ("text", "expected_html"),
    [
        ("So $a_1 * b_2 * c$.", '<math display="inline"><mrow><msub>'),
        (r"So \(x^2\).", "<msup>"),
        (r"\[ x = 1 \]", '<math display="block">'),
        ("Then:\n$$\na\n=\n- b\n$$\nDone", "<mi>a</mi><mo>=</mo>"),
        ("- Item\n  \\[\n  \\frac12\n  \\]", "<mfrac>"),
        (r"$$\begin{aligned}a&=b\\c&=d\end{aligned}$$", '<mtd columnalign="right">'),
        (r"$$\begin{cases}1&x\\7& \end{cases}$$", "<mn>7</mn>"),
        (r"$\text{<img>}$", "<mtext>&lt;img&gt;</mtext>"),
        (r"$\href{https://a.example}{y}$", "<mrow><mrow><mrow><mi>y</mi>"),
    ],
)
def test_formulas_become_mathml(text, expected_html):
    assert expected_html in render_markdown(text)
