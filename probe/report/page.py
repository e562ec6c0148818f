"""One HTML file that needs no server and no network: a template, its scripts and styles, and its data.

Users' text reaches a page only through the template, which escapes it, or as data, which scripts set as text.
Should that ever fail, the page's policy lets the browser run no script but ours, and load nothing.
"""

import base64
import functools
import gzip
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from probe.errors import printable, strict

_PLAIN_BYTES = 100_000  # larger data is compressed


def render_page(
    template: str, *, scripts: Sequence[str] = (), styles: Sequence[str] = (), data: Mapping[str, str], **context: Any
) -> str:
    """`template` extends "page.html". It, the scripts and the styles are files in `assets/`.

    `data` maps names to results of `packed`; a script gets one back with `await load(name)`.
    """
    code = [
        f"/*\n{_asset('uplot.LICENSE.txt')}*/\n{_asset('uplot.min.js')}",
        "\n".join(map(_asset, ("page.js", *scripts))),
    ]
    style = "\n".join(map(_asset, ("uplot.min.css", "page.css", *styles)))
    policy = (
        f"default-src 'none'; script-src {' '.join(map(_hash, code))}; style-src {_hash(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    trusted = {"scripts": map(Markup, code), "style": Markup(style), "policy": Markup(policy)}
    blocks = {name: Markup(text.replace("<", "\\u003c")) for name, text in data.items()}
    return _templates().get_template(template).render(context, data=blocks, **trusted)


def packed(value: Any) -> str:
    """As JSON; if that is long, as a JSON string that holds it in gzip and Base64. `value` is a list or a dict."""
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        text = json.dumps(strict(value), separators=(",", ":"))
    if len(text) <= _PLAIN_BYTES:
        return text
    return f'"{base64.b64encode(gzip.compress(text.encode(), compresslevel=4, mtime=0)).decode()}"'


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )


def _asset(name: str) -> str:
    return (resources.files("probe.report") / "assets" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
