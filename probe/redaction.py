"""Finds secrets in arguments, text and source lines, and puts a mark in their place.

A secret is known by the name that it is given under (`--hf-token X`, `api_key="X"`), by its own form (`hf_...`, the
password in a URL), or from a command line or an environment that `learn` has seen. The mark is the same for every
secret, so it tells nothing of one, and redacting twice changes nothing.
"""

import enum
import functools
import inspect
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MARK = "<redacted>"

_Span = tuple[int, int]

_learned: frozenset[str] = frozenset()


# ---- by name ----


class _Secrecy(enum.IntEnum):
    """What a name says about its value."""

    NONE = 0
    IF_RANDOM = 1  # `key` may be a column's name, and `eos_token` a piece of text
    UNLESS_A_MODELS = 2  # `token`, unless the value is a number or looks like "<eos>"
    CERTAIN = 3


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRETS = _words("password passwd passphrase passcode pwd pw secret credential cred authorization auth cookie")
_JOINED_SECRET = re.compile(r"\w*(password|passwd|secret)|(api|access|auth|secret|private|hf|wandb)(key|token)")
# Before `key`, `token` and the like, these leave no doubt.
_ISSUERS = _words(
    "access account admin anthropic api app auth aws azure bearer client comet consumer cos database db decryption "
    "encryption gcp gemini gh github gitlab google hf hub huggingface kaggle license login mlflow modelscope mysql "
    "neptune oauth obs openai oss private proxy redis refresh s3 sas secret security service signing slack smtp ssh "
    "storage subscription swanlab user wandb"
)
_NEEDS_AN_ISSUER = _words("key token pass pat ak sk signature sig")
# Before `token`, these mean a piece of a model's input.
_MODEL_WORDS = _words(
    "action add assistant audio begin blank boi bos class cls concept cur current decoder delimiter draft drop end eod "
    "eoi eol eom eos eot first global identifier image img init initializer input instance last mask max media middle "
    "min modifier n new newline next num output pad padding patch per placeholder pooling pred prefix prev prompt "
    "query register response sentinel sep separator sos special split start step stop suffix target task text think "
    "time trigger unk unknown video vision word"
)
_SUFFIXES = _words("b64 base64 dev header prod read str string val value write")  # `hf_token_read` is still one
_ABOUT_A_SECRET = _words("dir env file folder id name path type url")
_SWITCHES = _words("ask disable enable no require skip with without")
_WORD = re.compile(r"[Ss]3|[Bb](?:ase)?64|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_NO_VALUE = re.compile(r"(?i:|true|false|none|null|yes|no)|\$[A-Z_]+|\$?\{[\w.:]*\}|%s")
_MODEL_TOKEN = re.compile(r"-?\d{1,7}|<.*>|\[.*\]|\W*", re.DOTALL)
_RANDOM = re.compile(r"(?![/.~])(?=.*(?:\d[A-Za-z]+\d.*){2})[\w+/=.%-]{16,}", re.ASCII)


@functools.lru_cache(maxsize=4096)
def _secrecy(name: str) -> _Secrecy:
    """Goes by the last word, so that `--max-new-tokens` and `--tokenizer` are no secrets, and nor is `--token-file`."""
    spelt = [word.lower() for word in _WORD.findall(name)]
    while len(spelt) > 1 and spelt[-1] in _SUFFIXES:
        spelt.pop()
    words = [word if word.endswith(("ss", "ws", "os", "as", "is", "bs")) else word.removesuffix("s") for word in spelt]
    if not words or words[-1] in _ABOUT_A_SECRET or words[0] in _SWITCHES or name == "PWD":
        return _Secrecy.NONE
    last, before = words[-1], words[-2] if len(words) > 1 else ""
    if last in _SECRETS or _JOINED_SECRET.fullmatch(last) or (last in _NEEDS_AN_ISSUER and before in _ISSUERS):
        return _Secrecy.UNLESS_A_MODELS if (before, last) == ("user", "token") else _Secrecy.CERTAIN
    if "." in name and _secrecy(name.rpartition(".")[0][-100:]) is _Secrecy.CERTAIN:  # an entry of `secrets`
        return _Secrecy.CERTAIN
    if spelt[-1] == "token" and before not in _MODEL_WORDS:
        return _Secrecy.UNLESS_A_MODELS
    return _Secrecy.NONE if (_SECRETS | _NEEDS_AN_ISSUER).isdisjoint(words) else _Secrecy.IF_RANDOM


def is_secret(name: str, value: str) -> bool:
    """Whether text that is given under this name is a secret as a whole."""
    secrecy = _secrecy(name)
    if secrecy is _Secrecy.NONE or _NO_VALUE.fullmatch(value):
        return False
    if secrecy is _Secrecy.IF_RANDOM:
        return _RANDOM.fullmatch(value[:200]) is not None
    return secrecy is _Secrecy.CERTAIN or not _MODEL_TOKEN.fullmatch(value)


# ---- text ----

_FORMS = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|gsk|npm)_[A-Za-z0-9]{20,}
      | (?:github_pat_|wandb_v1_|glpat-|xox[abeprs]-|pypi-Ag|AIza|ya29\.)[\w-]{20,}
      | sk[-_](?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}
      | (?:AKIA|ASIA|LTAI)[A-Za-z0-9]{16,}
      | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
      | -----BEGIN[A-Z ]*PRIVATE\ KEY-----.*?(?:-----END[A-Z ]*-----|\Z)
    )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_SURROUNDED = tuple(
    re.compile(pattern)
    for pattern in (
        r"""://[^\s:/@"']*:(?!\d+/)([^\s"'?#]+)@""",  # a password; it may hold a slash or an @ that was not escaped
        r"""(?:http|https)://([^\s:/@"']{12,})(?::[^\s/@"']*)?@""",  # a token in the place of the user
        r"""[?&](?i:key|sig|code|[\w-]*signature)=([^\s&#"']+)""",
        r"""://(?:hooks\.slack\.com/\w+|[\w.]+/(?:api/webhooks|open-apis/bot/v2/hook))/([\w/-]+)""",
        r"""\b(?i:bearer) +(?=[a-z]*[^a-z\s])([\w.~+/=-]{8,})""",
    )
)
_NAMED = re.compile(r"""(?<![\w.-])(?:(--[\w.-]+) +(?!-)|([\w.-]+)\\?["']?\]?\s*[:=]\s*)""")
_VALUE = re.compile(
    r"""\\"(.*?)(?:\\"|\Z)|"((?:\\.|[^"\\])*)|'((?:\\.|[^'\\])*)"""  # a text that was cut short lacks the last quote
    r"""|(?:(?i:bearer|basic|token) +)?(\$?\{\w*\}|[^\s&,;"')}]+)""",
    re.DOTALL,
)


def text(content: str) -> str:
    """Free text, such as an error's message, a URL, a line for a shell, or JSON."""
    return _marked(content, _in_text(content))


def value(name: str, content: Any) -> Any:
    """A value that is given under a name, with all the text in its lists, tuples and dicts. Numbers stay."""
    if type(content) is str:
        return MARK if is_secret(name, content) else text(content)
    if isinstance(content, Mapping):
        return {key: value(f"{name}.{key}", item) for key, item in content.items()}
    if type(content) not in (list, tuple):
        return content
    if all(type(item) is str for item in content):
        return type(content)(MARK if is_secret(name, word) else word for word in arguments(content))
    return type(content)(value(name, item) for item in content)


def label(name: str) -> str:
    """Text that is nearly always a plain name, such as the key of a dict. This is quicker than `text`."""
    is_plain = "://" not in name and not any(secret in name for secret in _learned) and not _FORMS.search(name)
    return name if is_plain else text(name)


def _in_text(content: str) -> Iterator[_Span]:
    yield from _under_any_name(content)
    for named in _NAMED.finditer(content):
        name = named[1] or named[2]
        if _secrecy(name) and (found := _VALUE.match(content, named.end())):
            group = found.lastindex or 0
            if is_secret(name, found[group]):
                yield found.span(group)


def _under_any_name(content: str) -> Iterator[_Span]:
    for secret in _learned:
        if secret in content:
            yield from (found.span() for found in re.finditer(re.escape(secret), content))
    yield from (found.span() for found in _FORMS.finditer(content))
    for pattern in _SURROUNDED:
        yield from (found.span(1) for found in pattern.finditer(content) if not _NO_VALUE.fullmatch(found[1]))


def _marked(content: str, spans: Iterable[_Span]) -> str:
    """Spans that overlap or touch share one mark."""
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += content[done:start], MARK
        done = max(done, end)
    return "".join(parts) + content[done:]


# ---- a program's arguments ----

_ASSIGNMENT = re.compile(r"[-+~]*([\w.-]+)=")
_TAKES_NEXT_WORD = re.compile(r"--?[A-Za-z][\w.-]*|[A-Z][A-Z\d_.]*")  # an option, or the KEY of "KEY VALUE"
_BEFORE_A_SCRIPT = re.compile("-[a-z]*c")  # as in `sh -c`, where a value ends before its word does
_OPTION = re.compile(r"--.*|-[a-z]{1,3}", re.DOTALL)
_SHORTEST_LEARNED = 8  # a shorter one may well be a part of other text


def arguments(words: Sequence[str]) -> list[str]:
    """The words of a command line. There are as many afterwards."""
    return [_marked(word, spans) for word, spans in _in_arguments(words)]


def learn(words: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
    """From now on, the secrets of this command line and environment are redacted wherever else they turn up."""
    global _learned
    found = {word[start:end] for word, spans in _in_arguments(words) for start, end in spans}
    found |= {content for name, content in (variables or {}).items() if is_secret(name, content)}
    _learned = _learned.union(filter(_is_distinctive, found))


def learn_from_process() -> None:
    learn([str(word) for word in getattr(sys, "argv", ())], dict(os.environ))


def _is_distinctive(secret: str) -> bool:
    """A password such as "bilinear" must not cost an op its argument, nor a path to a key file a folder its name."""
    is_a_word = len(secret) < 2 * _SHORTEST_LEARNED and re.fullmatch("[a-z_]+", secret)
    return len(secret) >= _SHORTEST_LEARNED and MARK not in secret and not is_a_word and not secret.startswith("/")


def _in_arguments(words: Sequence[str]) -> Iterator[tuple[str, list[_Span]]]:
    for previous, word in zip(["", *words], words, strict=False):
        assignment = None if _BEFORE_A_SCRIPT.fullmatch(previous) else _ASSIGNMENT.match(word)
        if _TAKES_NEXT_WORD.fullmatch(previous) and not _OPTION.fullmatch(word) and is_secret(previous, word):
            yield word, [(0, len(word))]
        elif assignment and is_secret(assignment[1], word[assignment.end() :]):
            yield word, [(assignment.end(), len(word))]
        else:
            yield word, list(_in_text(word))


def shell_line(words: Sequence[str]) -> tuple[str, list[str]]:
    """A command that can be run although it was redacted, and the variables from which it takes its secrets.

    The shell refuses to run it while one of them is not set.
    """
    variables: list[str] = []
    quoted = []
    for previous, word in zip(["", *words], words, strict=False):
        first, *rest = word.split(MARK)
        line, before = shlex.quote(first) if first or not rest else "", first or previous
        for part in rest:
            variables.append(_variable_after(before, variables))
            line += f'"${{{variables[-1]}:?}}"' + (shlex.quote(part) if part else "")
            before = part
        quoted.append(line)
    return " ".join(quoted), variables


def _variable_after(before: str, taken: Sequence[str]) -> str:
    name = "".join(re.findall(r"[A-Za-z][\w.-]*", before, re.ASCII)[-1:])
    name = re.sub(r"\W", "_", name).upper()
    stem = name if _secrecy(name) else "SECRET"
    return stem if stem not in taken else f"{stem}_{len(taken) + 1}"


# ---- a function's arguments ----


def secret_slots(function: Any, *, is_method: bool = False) -> dict[str, str]:
    """The positions and names of those parameters that may be given a secret. Nearly always there are none."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it is native
        return {}
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    numbered = enumerate(names[1:] if is_method else names)
    return {str(position): name for position, name in numbered if _secrecy(name) > _Secrecy.IF_RANDOM}


def in_slots(slots: Iterable[tuple[str, Any]], names: Mapping[str, str]) -> list[tuple[str, Any]]:
    """For positional arguments, whose names a record does not keep. `names` comes from `secret_slots`."""
    return [(slot, value(names[slot], arg) if slot in names and type(arg) is str else arg) for slot, arg in slots]


# ---- source lines ----

_SOURCE_PART = re.compile(
    r"""[rbfuRBFU]{0,2}(?P<quote>"{3}|'{3}|["'])(?P<literal>(?:\\.|(?!(?P=quote)).)*)(?P=quote)?"""
    r"""|\#(?P<comment>.*)|(?P<name>[\w.]+)|\S"""
)
_GIVES_NAME = re.compile(r"\s*(?:=|!=|:)")
_LOGINS = ("login", "HTTPBasicAuth", "SecretStr")


def source(line: str) -> str:
    """One line of Python. Only its literals and its comment can hold a secret: `token = logits.argmax()` stays."""
    return _marked(line, [*_under_any_name(line), *_in_source(line)])


def _in_source(line: str) -> Iterator[_Span]:
    """Follows which name each literal is given under. The line may be any part of a statement."""
    name = shared = last = ""  # `shared` is the name for all items of the innermost bracket
    outside: list[tuple[str, str]] = []
    previous = ""
    for part in _SOURCE_PART.finditer(line):
        token, gives_name = part[0], _GIVES_NAME.match(line, part.end())
        if group := next((group for group in ("literal", "comment") if part[group] is not None), None):
            last, start = part[group], part.start(group)
            yield from ((start + low, start + high) for low, high in _in_text(last))
            if group == "literal" and not gives_name and is_secret(name, last):
                yield part.span(group)
            elif last.startswith("--") or (previous == "(" and _secrecy(last) > _Secrecy.IF_RANDOM):
                shared = last  # as in getenv("HF_TOKEN", "X")
        elif part["name"]:
            last = token
        elif token in "([{":
            outside.append((name, shared))
            is_applied = previous[-1:].isalnum() or previous[-1:] in ("_", ")", "]")
            if not is_applied:
                shared = name
            elif token == "(" and last.endswith(_LOGINS):
                shared = "password"
            else:
                shared = last if token == "(" and _secrecy(last) is _Secrecy.CERTAIN else ""
            name = shared
        elif token in ")]}":
            inner = shared
            name, shared = outside.pop() if outside else ("", "")
            name = max(name, inner, key=_secrecy) if line[part.end() :].lstrip().startswith("or ") else name
        elif token in ",;":
            name = shared
        if gives_name and last != "default" and (part.lastgroup or token == "]"):
            is_annotation = previous == ":" and _secrecy(name)
            name = name if is_annotation else last
        previous = token
