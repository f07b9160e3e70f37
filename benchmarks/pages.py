"""How well and how fast pages are read, beside trafilatura.

    python benchmarks/pages.py DATA

DATA has a directory for each labelled set, with `<id>.html.gz` files and a `truth.json` that maps
each id to its `url`, `type` and `text`. This needs `pip install trafilatura lxml_html_clean`, which
the project does not install.

A hash of each page's site holds out a third of the sites. Tune on the other pages only, and read
nothing but the totals of those held out.
"""

import gzip
import hashlib
import json
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from urllib.parse import unquote, urljoin, urlsplit

import lxml.html
import trafilatura

from outlast.tools.extraction import build_excerpt, build_html_outline, needs_browser, page_markdown

UTF8 = lxml.html.HTMLParser(encoding="utf-8")
SPLITS = ("tuned", "held out")
SECOND_LEVEL_DOMAINS = ("co", "com", "org", "net", "gov", "ac", "edu")
READERS = {
    "outlast": page_markdown,
    "trafilatura": lambda html, url: (
        trafilatura.extract(
            html, url=url, output_format="markdown", favor_recall=True, include_links=True
        )
        or ""
    ),
}
PROSE = "Some words, which make a sentence of a usual length for a page. "
# Each shape is a start, and a chunk that is repeated up to the size.
SHAPES = {
    "article": ("<article>", f"<h2>Part</h2><p>{PROSE * 4}<a href=/x>More</a><pre>x = 1</pre>"),
    "siblings": ("<ul>", "<li class=item><a href=/x>An item</a> for 5 euros</li>"),
    "table": ("<table>", "<tr><td>A cell</td><td>12.5</td><td>Another cell</td></tr>"),
    "inline": ("<p>", "10<sup>4</sup> <span>18</span><span>99</span> un<b>done</b> "),
    "nesting": ("", f"<div class=box>{PROSE}"),
    "nested tables": ("", f"<table><tr><td>{PROSE}"),
}


@dataclass
class Page:
    id: str
    url: str
    type: str
    text: str
    html: bytes

    @property
    def split(self):
        return SPLITS[hashlib.sha256(get_site(self.url).encode()).digest()[0] % 3 == 0]


def get_site(url):
    """Return the registered domain of `url`, or of the page that it archives."""
    url = re.sub(r"^https?://web\.archive\.org/web/[^/]+/", "", url)
    labels = (urlsplit(url).hostname or "").split(".")
    has_long_suffix = len(labels[-1]) == 2 and labels[-2] in SECOND_LEVEL_DOMAINS
    return ".".join(labels[-3 if has_long_suffix else -2 :])


def load_pages(directory):
    return [
        Page(id, x["url"], x["type"], x["text"], gzip.decompress(path.read_bytes()))
        for id, x in json.loads((directory / "truth.json").read_bytes()).items()
        for path in [directory / f"{id}.html.gz"]
    ]


def extract_words(text):
    return re.findall(r"\w+", text)


def strip_link_targets(markdown):
    return re.sub(r"\]\((?:\([^()\n]*\)|[^()\n])*\)", "]", markdown).replace(r"\_", "_")


def count_four_grams(text):
    matches = extract_words(text)
    return Counter(zip(*(matches[i:] for i in range(min(4, len(matches)))), strict=False))


def compute_accuracy(pages, outputs):
    """F1, precision and recall over word 4-grams. The last two are means over pages."""
    precisions, recalls = [], []
    for page in pages:
        expected, actual = (
            count_four_grams(page.text),
            count_four_grams(strip_link_targets(outputs[page.id])),
        )
        match_count = sum(min(count, actual[run]) for run, count in expected.items())
        precisions += [match_count / actual.total()] if actual else []
        recalls += [match_count / expected.total()] if expected else []
    precision, recall = fmean(precisions), fmean(recalls)
    return 2 * precision * recall / (precision + recall), precision, recall


def normalize_text(text):
    return "".join(extract_words(text))


def check_preserved_elements(page, markdown):
    """For each code block, table row and listing link in the labelled text: did it come through?

    Code must be in a fence, a row on one line of a table, and a link must have its absolute target.
    """
    tree = lxml.html.fromstring(page.html.decode(errors="replace").encode(), parser=UTF8)
    truth, plain = normalize_text(page.text), strip_link_targets(markdown)
    fenced = normalize_text(
        "".join(m[2] for m in re.finditer(r"(?s)(`{3,})[^\n]*\n(.*?)\1", markdown))
    )
    rows = "\n".join(normalize_text(line) for line in plain.splitlines() if "|" in line)

    def find_labelled(path, min_length):
        matches = (
            (element, normalize_text(element.text_content())) for element in tree.xpath(path)
        )
        return [
            (element, text)
            for element, text in matches
            if len(text) >= min_length and text in truth
        ]

    yield from (("code", text in fenced) for _, text in find_labelled("//pre", 10))
    yield from (("rows", text in rows) for _, text in find_labelled("//tr[*[2]][not(.//tr)]", 10))
    if page.type in ("listing", "collection"):
        base, targets = urljoin(page.url, tree.xpath("string(//base/@href)")), unquote(markdown)
        links = {}
        for link, text in find_labelled("//a[@href][not(starts-with(@href, '#'))]", 15):
            target = unquote(urljoin(base, link.get("href").strip()))
            links[text] = links.get(text) or target in targets
        yield from (("links", matches) for matches in links.values())


def measure_cpu(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def compare_readers(sets):
    all_pages = [page for pages in sets.values() for page in pages]
    outputs = {name: {} for name in READERS}
    seconds = Counter()
    for read in READERS.values():
        read(all_pages[0].html, all_pages[0].url)  # imports and caches are not counted
    for page in all_pages:
        for name, read in READERS.items():
            outputs[name][page.id], elapsed_seconds = measure_cpu(read, page.html, page.url)
            seconds[name] += elapsed_seconds
    for name, texts in outputs.items():
        print(f"\n{name}: {1000 * seconds[name] / len(all_pages):.1f} ms of CPU a page")
        for split in (*SPLITS, "all"):
            for label, pages in sets.items():
                selected_pages = [page for page in pages if split in (page.split, "all")]
                template = "F1 {:.3f}  precision {:.3f}  recall {:.3f}"
                row = f"  {split:<9}{label:<6}{len(selected_pages):>3} pages  "
                print(row + template.format(*compute_accuracy(selected_pages, texts)))
        matches = [
            (page.split, *item)
            for page in all_pages
            for item in check_preserved_elements(page, texts[page.id])
        ]
        for kind in ("code", "rows", "links"):
            shares = []
            for split in (*SPLITS, "all"):
                items = [ok for h, k, ok in matches if k == kind and split in (h, "all")]
                shares += [f"{split} {fmean(items):.1%} of {len(items)}"] if items else []
            print(f"  {kind} kept: {', '.join(shares)}")
    print(f"\nCPU time against trafilatura's: {seconds['outlast'] / seconds['trafilatura']:.2f}")


def measure_growth():
    print("\nCPU seconds at 1 MB and 10 MB")
    for shape, (start, chunk) in SHAPES.items():
        times = {}
        for size in (1_000_000, 10_000_000):
            html = f"<script src=a.js></script>{start}{chunk * (size // len(chunk))}".encode()
            text, elapsed_seconds = measure_cpu(page_markdown, html, "https://example.com/")
            for name, seconds in {
                "markdown": elapsed_seconds,
                "structure": measure_cpu(build_html_outline, html, "https://example.com/")[1],
                "shell": measure_cpu(needs_browser, html)[1],
                "question": measure_cpu(build_excerpt, text, question="What is the usual length?")[
                    1
                ],
            }.items():
                times.setdefault(name, []).append(f"{seconds:.2f}")
        print(f"  {shape:<14}" + "   ".join(f"{name} {' '.join(x)}" for name, x in times.items()))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    labels = sorted(Path(sys.argv[1]).glob("*/truth.json"))
    if not labels:
        sys.exit(f"No directory in {sys.argv[1]} has a truth.json.")
    compare_readers({path.parent.name: load_pages(path.parent) for path in labels})
    measure_growth()
