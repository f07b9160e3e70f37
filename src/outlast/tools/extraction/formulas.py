"""Conversion of formulas to TeX: from their source if the page has it, otherwise from MathML."""

from outlast.tools.extraction.dom import Element, Text

# By MathML tag: the TeX template, with one placeholder for each child.
_TEMPLATES = {
    "mfrac": r"\frac{%s}{%s}",
    "msup": "%s^{%s}",
    "msub": "%s_{%s}",
    "msubsup": "%s_{%s}^{%s}",
    "mover": "%s^{%s}",
    "munder": "%s_{%s}",
    "munderover": "%s_{%s}^{%s}",
    "mroot": r"\sqrt[%s]{%s}",
}
_SEPARATORS = {"mtable": r" \\ ", "mtr": " & ", "mfenced": ", "}
_INVISIBLE_OPERATORS = "\u2061\u2062\u2063\u2064"


def _convert_mathml(element: Element) -> str:
    tag = element.tag
    parts = []
    for node in element:
        if type(node) is Text and (text := node.data.strip().strip(_INVISIBLE_OPERATORS)):
            parts.append(text)
        elif type(node) is Element and not node.tag.startswith(("annotation", "mphantom")):
            parts.append(_convert_mathml(node))
    if (template := _TEMPLATES.get(tag)) and template.count("%s") == len(parts):
        if tag == "mroot":
            parts.reverse()
        elif tag != "mfrac" and " " in parts[0]:
            parts[0] = f"{{{parts[0]}}}"
        return template % tuple(parts)
    tex = _SEPARATORS.get(tag, " ").join(filter(None, parts))
    match tag:
        case "msqrt":
            return rf"\sqrt{{{tex}}}"
        case "mtable":
            return rf"\begin{{matrix}} {tex} \end{{matrix}}"
        case "mfenced":
            return f"{element.attr('open', '(')}{tex}{element.attr('close', ')')}"
    return tex


def replace_formulas(body: Element) -> None:
    """Replace each formula with `$tex$`. Call this before hidden elements are removed."""
    for formula in body.select("math:not(math *), script[type^='math/tex']"):
        source = formula if formula.tag == "script" else formula.select_one("[encoding*=tex]")
        tex = source.text if source else formula.attr("alttext") or _convert_mathml(formula)
        rendering = formula.closest(".katex, .mwe-math-element, mjx-container") or formula
        if tex.strip() and rendering.parent:
            rendering.replace_with(Text(f"${tex.strip()}$"))
