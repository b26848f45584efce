"""Keep the credentials in a URL out of whatever is shown or stored."""

import re
from typing import Any

HIDDEN = "***"
_START = r"\b(?:[a-z][a-z0-9]{1,9}://|https?:/)"  # as a path, it has lost a slash
# A URL ends before the punctuation of a sentence, or before the next URL of a list.
_URL = re.compile(rf"""({_START})([^\s"]*?)(?=[]',.:;)]{{0,4}}(?:[\s"]|$)|'?,'?{_START})""", re.I)
# A parameter is shown only if it is known to be harmless.
_HARMLESS = {"id", "versionid", "download", "dl", "raw", "ref", "revision", "export", "format"}


def redact(value: Any) -> Any:
    """Text, or JSON, with the user, password and query of each URL in it hidden."""
    if isinstance(value, dict):
        return {key: redact(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(redact, value))
    return _URL.sub(_hidden, value) if isinstance(value, str) else value


def _hidden(url: re.Match[str]) -> str:
    def parameter(found: re.Match[str]) -> str:
        name, equals, _ = found[0].partition("=")
        return found[0] if name.lower() in _HARMLESS else f"{name * bool(equals)}{equals}{HIDDEN}"

    # A password may hold a slash, as AWS's do.
    rest = re.sub(r"^([^/?#]*@|[^/?#:]+:(?!\d+/)[^@]*@)", f"{HIDDEN}@", url[2])
    place, mark, query = rest.partition("?")
    query, hash_sign, fragment = query.partition("#")
    return url[1] + place + mark + re.sub(r"[^&]+", parameter, query) + hash_sign + fragment
