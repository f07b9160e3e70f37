"""Answer questions from a blog that is published with Datasette.

python examples/blog_search.py https://datasette.example.com/blog entries "What about otters?"
"""

import argparse

from outlast import Agent
from outlast.tools import datasette


def blog_agent(url: str, table: str) -> Agent:
    search_blog = datasette(url, table, name="search_blog", description="Search the blog's posts.")
    return Agent(
        name="blog",
        tools=[search_blog],
        instructions="Answer from the blog's posts only, and name the posts that you used.",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question from a blog's posts.")
    parser.add_argument("url", help="the Datasette site, or one database on it")
    parser.add_argument("table", help="a table with a full-text index")
    parser.add_argument("question")
    asked = parser.parse_args()
    print(blog_agent(asked.url, asked.table).run(asked.question).output)
