"""Keeping passwords, tokens and keys out of what is stored or shown. A secret is told by its name or by its form.

What the code has set is hidden at the least doubt, since the code will set it again. What training has set is needed
for the resume, so it is left out only if it is a *credential*: a secret beyond doubt.

A webhook, a signed URL and a command line that passes a credential are credentials too.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import pairwise, starmap
from typing import Any

HIDDEN = "<hidden>"
_LONGEST_SETTING = 1 << 20  # A longer text is data, such as a corpus, and is not searched.

_ALWAYS_SECRET = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar|ion)|credential|apikey|authorization|webhook|cookie|connectionstring"
)
_SECRET_ENDINGS = {"pwd", "pw", "pass", "auth", "creds", "dsn", "sig", "signature", "jwt", "bearer", "sas", "pat"}
_KEYS = {"key", "keys", "token", "tokens", "pat"}
_SECRET_OWNERS = {
    *("access", "account", "api", "auth", "bot", "client", "license", "private", "refresh", "session", "ssh"),
    *("anthropic", "aws", "azure", "comet", "github", "hf", "hub", "neptune", "openai", "slack", "wandb"),
}
# The words before "token" in a tokenizer's settings.
_VOCABULARY = {
    *("bos", "eos", "eot", "sos", "pad", "padding", "unk", "unknown", "oov", "sep", "cls", "mask", "blank", "start"),
    *("end", "stop", "special", "image", "video", "audio", "delimiter", "placeholder", "initializer", "class", "per"),
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|\W*")
_FIELD_NAME = re.compile(r"[A-Za-z]?[a-z_./@ -]{0,32}\d{0,2}")  # As in label_key="val/top1".
_KNOWN_FORMS = re.compile(
    r"""(?<![\w-])(?:
        hf_[A-Za-z0-9]{30,} | gh[pousr]_\w{30,} | github_pat_\w{30,} | glpat-[\w-]{20,} | wandb_v1_\w{30,}
        | sk-[\w-]{20,} | xox[a-z]-[\w-]{10,} | A[KS]IA[A-Z0-9]{16} | AIza[\w-]{35} | eyJ[\w-]{8,}\.[\w-]+\.[\w-]*
    ) | (?<=Bearer\ )[\w.~+/=-]+ | -----BEGIN[A-Z ]*PRIVATE\ KEY-----.* | (?<=://hooks\.slack\.com/)\S+""",
    re.VERBOSE | re.DOTALL,
)
# A URL that has been through pathlib has one slash.
_URL_PASSWORD = re.compile(r"(://?[^\s/:]*:)(?!\d+/)[^\s]{1,256}@|(https?://?)[^\s/:@]+@")
_URL_QUERY = re.compile(r"""\?[\w.%-]+=[^\s'"]*""")
_QUERY_VALUE = re.compile(r"=[^&]+")
_ASSIGNED_NAME = re.compile(r"""(?<![\w-])(?:([\w-]+)["']?[ \t]*[=:][ \t]*|(--[\w-]+)[ \t]+(?!-))""")
_ASSIGNED_VALUE = re.compile(r"""b?"([^"]*)"|b?'([^']*)'|((?:Bearer |Basic )?[^\s,;&)}"']+)""")
_OWNERS_OF_IDS = {"account", "bot", "client", "hub", "session"}  # Their `key` may well just say which one is meant.
_CREDENTIAL_NAME = re.compile(
    rf"(pass(word|wd|phrase)|apikey|authorization|credential|client secret|secret key|\bauth|webhook( url)?"
    r"|\bcookie|connection string"
    rf"|\b({'|'.join(sorted(_SECRET_OWNERS))}) token|\b({'|'.join(sorted(_SECRET_OWNERS - _OWNERS_OF_IDS))}) key)s?$"
)
_SECRET_URL = re.compile(  # With a password or a signature, or a webhook's.
    r"""[\w+]+://(?: [^\s/:@]*:[^\s/@]+@ | [^\s?]*\?(?:\S*&)?(?i:[\w-]*signature|sig)=[^\s&]{15}
    | hooks\.slack\.com/ | discord\.com/api/webhooks/ )\S+""",
    re.VERBOSE,
)
_AROUND_A_TOKEN = re.compile(r"^Bearer |^https?://(?=[^\s/@]+@)|@\S+$")
_MADE_OF_WORDS = re.compile(r"sk(-[a-z\d]+)([-_]+[a-z\d]+){3,}[-_]*")  # As sk-hynix-opens-a-plant.
# A language model's `token` is a word, and a login's is a long random text.
_DOUBTFUL_NAME = re.compile(rf"(token|secret|({'|'.join(sorted(_OWNERS_OF_IDS))})[_-]?keys?)$", re.I)
_NAME_OF_A_PLACE = re.compile(r"(page|next|continuation|cursor|resume|start|starting|sync)[_-]?token$", re.I)
_PART_OF_A_NAME = re.compile(r"pass|key|token|auth|credential|secret|webhook")  # Of any of the above.
_RANDOM_TEXT = re.compile(r"(?=[\w.+/=-]{20,512}$).*(\d[A-Za-z]|[A-Za-z]\d).*")
_OPTION = re.compile(r"(^| )--?[A-Za-z]")
_ARGUMENT_BREAK = re.compile(r"""[\s='"]+""")
_NAME_OF_AN_ARGUMENT = re.compile(r"--(?!no-)[\w-]+|[A-Z\d]+_[A-Z\d_]+")  # One word in capitals may be prose.
_LOGIN = re.compile(r"[A-Za-z][\w.@-]*:(?!/)\S{6,}")  # As curl takes it.
_VARIABLE = re.compile(r"(?<!\S)([A-Z]+)=")
SHORTEST_SECRET = 8  # A shorter text is stored when training puts it somewhere else, unless its name tells.
_LONGEST_CREDENTIAL = 1 << 14


class Credentials:
    """Tells them by the name of their slot, by their form, and by the environment's secrets as they are now."""

    @cached_property
    def _of_the_environment(self) -> dict[str, str]:
        """The names of the variables, by value."""
        return {
            value.strip(): name
            for name, value in os.environ.items()
            if _names_a_credential(name) or (_ends_as_a_key(name) and _is_secret(name, value))
            if len(value.strip()) >= SHORTEST_SECRET
        }

    @cached_property
    def _unmistakable(self) -> list[str]:
        """Those of the environment that no other text has in it by chance. A mere `KEY` may be part of a path."""
        found = self._of_the_environment.items()
        secret = (value for value, name in found if _names_a_credential(name) or not name.upper().endswith("_KEY"))
        return [value for value in secret if _RANDOM_TEXT.fullmatch(value)]

    def is_one(self, value: object, name: str = "") -> bool:
        if type(value) is bytes and len(value) <= _LONGEST_CREDENTIAL:
            value = value.decode("latin-1")
        if type(value) is not str or not value:
            return False
        text = value.strip()  # One that is read from a file ends with a newline.
        if text in self._of_the_environment or has_credential_form(text) or _names_a_credential(name[-64:]):
            return True
        if self._unmistakable and any(secret in text for secret in self._unmistakable):
            return True
        if "-" in text and _is_command_line(text) and self._is_in_command(text):
            return True
        return bool(_RANDOM_TEXT.fullmatch(text) and _DOUBTFUL_NAME.search(name) and not _NAME_OF_A_PLACE.search(name))

    def is_argument(self, before: object, word: object) -> bool:
        """Whether this word of a command is one, by its form or by the option or variable before it."""
        if type(word) is not str or len(word) < SHORTEST_SECRET or word.startswith(("-", "$")):
            return False
        if type(before) is str and before in ("-u", "--user") and _LOGIN.fullmatch(word):
            return True
        is_named = type(before) is str and _NAME_OF_AN_ARGUMENT.fullmatch(before) is not None
        return self.is_one(word, str(before)) if is_named else has_credential_form(word)

    def _is_in_command(self, text: str) -> bool:
        words = _ARGUMENT_BREAK.split(_VARIABLE.sub(r"--\1=", text))
        return any(starmap(self.is_argument, pairwise(["", *words])))

    def may_be_among(self, texts: Iterable[str]) -> bool:
        """Whether any is a credential, or the name of one."""
        return any(self.is_one(text, text if _PART_OF_A_NAME.search(text[-64:].lower()) else "") for text in texts)


def _is_command_line(text: str) -> bool:
    return len(text) <= _LONGEST_CREDENTIAL and "\n" not in text and _OPTION.search(text) is not None


def has_credential_form(text: str) -> bool:
    """Of the whole text. A sample of a corpus may well quote a token, and is data all the same."""
    if not SHORTEST_SECRET <= len(text) <= _LONGEST_CREDENTIAL:
        return False
    bare = _AROUND_A_TOKEN.sub("", text) if text.startswith(("Bearer ", "http")) else text
    is_token = _KNOWN_FORMS.fullmatch(bare) is not None
    return (is_token and not _MADE_OF_WORDS.fullmatch(text)) or _SECRET_URL.fullmatch(text) is not None


@lru_cache(maxsize=4096)
def _names_a_credential(name: str) -> bool:
    return _CREDENTIAL_NAME.search(" ".join(_words(name))) is not None


def _ends_as_a_key(name: str) -> bool:
    return name.upper().endswith(("_TOKEN", "_SECRET", "_KEY"))


def hide(value: Any, names: Iterable[object] = ()) -> Any:
    """A single value, or what may be shown of it. `names` are the keys that lead to it, outermost first."""
    if type(value) in (bytes, bytearray):
        text = value.decode("latin-1")
        return value if hide(text, names) == text else HIDDEN
    if not isinstance(value, str) and type(value) is not int:
        return value
    # wandb writes each setting as {"value": ...}.
    *outer, last = [name for name in names if isinstance(name, str) and name != "value"] or [""]
    if _is_secret(last, value) or (isinstance(value, str) and any(map(holds_secrets, outer))):
        return HIDDEN if value != "" else value
    return _hide_within(value) if isinstance(value, str) and len(value) <= _LONGEST_SETTING else value


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORDS.findall(name))


@lru_cache(maxsize=4096)
def holds_secrets(name: str) -> bool:
    """Whether the name alone says so, as `db_password` and `api_keys` do."""
    words = _words(name)
    owned_key = any(owner in _SECRET_OWNERS and word in _KEYS for owner, word in pairwise(words))
    return owned_key or _ALWAYS_SECRET.search("".join(words)) is not None


def _is_secret(name: str, value: str | int) -> bool:
    *before, last = _words(name) or ("",)
    if not isinstance(value, str):  # A password may be typed as a number. Other numbers are counts and ids.
        return last in ("password", "passwd", "pwd", "secret")
    if holds_secrets(name) or last in _SECRET_ENDINGS:
        return True
    if last.endswith("token"):
        return _VOCABULARY.isdisjoint(before[-1:]) and not _SPECIAL_TOKEN.fullmatch(value)
    return last == "key" and not _FIELD_NAME.fullmatch(value)


def hide_in_urls(text: str) -> str:
    """Hide each URL's password, and every value in its query, where signatures go by many names."""
    return _URL_QUERY.sub(lambda query: _QUERY_VALUE.sub(f"={HIDDEN}", query[0]), _hide_url_passwords(text))


def _hide_url_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(lambda match: f"{match[1] or match[2]}{HIDDEN}@", text)


def _hide_within(text: str) -> str:
    """For URLs, command lines and objects' `repr`, in which a secret is one part."""
    text = _hide_url_passwords(_KNOWN_FORMS.sub(HIDDEN, text))
    pieces, done = [], 0
    for name in _ASSIGNED_NAME.finditer(text):
        may_be_secret = name.start() >= done and _is_secret(name[1] or name[2], "Any text!")
        if may_be_secret and (value := _ASSIGNED_VALUE.match(text, name.end())):
            start, end = value.span(value.lastindex or 0)
            if text[start:end] not in ("", "None", "null", "True", "False") and _is_secret(name[0], text[start:end]):
                pieces += [text[done:start], HIDDEN]
                done = end
    return "".join([*pieces, text[done:]])
