"""Reads the manual's pages as GitHub shows them."""

import re
from typing import NamedTuple

from markdown_it import MarkdownIt
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


class Block(NamedTuple):
    language: str
    text: str
    # What a comment on the line before it says.
    note: str


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page):
    tokens = _tokens(page)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence":
            note = re.fullmatch(r"<!-- (.*) -->\n", before.content) if before else None
            yield Block(token.info, token.content, note[1] if note else "")


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    tokens = _tokens(page)
    titles = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def session(text):
    """Returns a console block's commands, and all their output."""
    commands, output, lines = [], "", iter(text.splitlines(keepends=True))
    for line in lines:
        if not line.startswith("$ "):
            output += line
            continue
        command = line[2:]
        while command.endswith("\\\n"):
            command += next(lines)
        if document := re.search(r"<<-? ?'?(\w+)", command):
            while not command.endswith(f"\n{document[1]}\n"):
                command += next(lines)
        commands.append(command.rstrip("\n"))
    return commands, output
