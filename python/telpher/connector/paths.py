"""Reads a path that no shell has seen, by the rules of the `telpher` command: it is used as meant, or refused."""

import re
from pathlib import Path
from urllib.parse import unquote

_FILE_URL = re.compile(r"file:(?://(?:localhost)?|(?!//))(/[^?#]*)", re.IGNORECASE)
_LIST = r"[,:;]\s*(/|~|\.\.?/|$)|\s~?/|^\[.*\]$"
_PATTERN = r"[*?{\[]"
# What is wanted instead of each.
_MISTAKES = {
    r"^\s|\s$|[\n\r\ufeff]": "a path with no white space around it, and no line break or byte-order mark",
    r"^[\"'`\u2018\u201c]|[\"'`\u2019\u201d]$": "a path with no quotes of its own",
    r"\$[A-Za-z_{(]|\{\{": "a path whose variables have been expanded, which no shell does within single quotes",
    r"^-": "a path, and not a flag",
    r"(?i)^s3:/": "a path: a bucket goes in 's3'",
}


def read_path(text: str, is_directory: bool = False) -> Path:
    """Returns an absolute path. A ValueError says what is wanted instead.

    A directory is made if it is missing, so a list or a pattern would pass for one.
    """
    for mistake, wanted in _MISTAKES.items():
        if re.search(mistake, text):
            raise ValueError(wanted)
    url = _FILE_URL.fullmatch(text)
    if not url and re.match(r"(?i)file:/|[a-z][a-z0-9+.-]*://", text):
        raise ValueError("a path, or a URL such as file:///mnt/kv, with ? and # as %3F and %23")
    if is_directory and re.search(_LIST, url[1] if url else text):
        raise ValueError('one path, or a JSON list of them such as ["/a", "/b"]')
    if url and re.search(r"%(?![0-9A-Fa-f]{2})|%00", url[1]):
        raise ValueError("a URL with % written as %25")
    path = Path(unquote(url[1], errors="surrogateescape") if url else text)
    try:
        # Path would drop the ./ that keeps a ~ from meaning the home.
        path = (path.expanduser() if text.startswith("~") else path).absolute()
    except RuntimeError:
        raise ValueError("the home of a user who has one") from None
    if is_directory and not url and re.search(_PATTERN, text) and not path.exists():
        raise ValueError(
            "each path in full in a JSON list, since no pattern is expanded; or make a folder of this name"
        )
    return path
