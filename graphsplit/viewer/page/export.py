"""Write the page: its style, its scripts and a run's data, in one file that loads nothing."""

import base64
import fnmatch
import hashlib
import json
import os
from pathlib import Path

from graphsplit.viewer.dumps import Dump
from graphsplit.viewer.errors import ViewError
from graphsplit.viewer.page.content import page_content
from graphsplit.viewer.reading import FILE_PATTERN, FORMAT

_ASSETS = Path(__file__).parent / "assets"
# They share one scope, and `main` starts the page.
_SCRIPTS = ("basics", "listing", "strip", "step", "tabs", "search", "main")

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>graphsplit</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script id="content" type="application/json">{content}</script>
<script>{script}</script>
</body>
</html>
"""


def export(dump: Dump, path: Path) -> None:
    try:
        if _belongs_to_a_dump(path):
            raise ViewError(
                f"{path} is a dump file, or is named like one",
                "give --html another name, such as dump.html.",
            )
        # As bytes, since other line ends would not match the hashes.
        path.write_bytes(_page(dump).encode())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ViewError(
            f"cannot write {path}: {error.strerror}",
            "give --html a file in a folder that exists and can be written to.",
        ) from None


def _belongs_to_a_dump(path: Path) -> bool:
    """By its name or its first line, so that links and renamed files count."""
    if fnmatch.fnmatch(os.path.basename(os.path.realpath(path)), FILE_PATTERN):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.readline(1 << 20)


def _page(dump: Dump) -> str:
    style = (_ASSETS / "page.css").read_text("utf-8")
    scripts = ((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    script = "\n".join(['"use strict";', *scripts])
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "base-uri 'none'; form-action 'none'"
    )
    # ASCII with no "<" cannot end its element, open a comment, or fail to encode.
    content = json.dumps(page_content(dump), separators=(",", ":")).replace("<", "\\u003c")
    return _PAGE.format(policy=policy, style=style, content=content, script=script)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
