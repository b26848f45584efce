"""Read a source's URL, and keep its credentials out of sight. Imports nothing heavy."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from ....rl_core.base.errors import InputError, suggest

SCHEMES = ("https", "http", "s3", "hf")
HIDDEN = "***"
_URL = re.compile(r"(\b[a-z][a-z0-9]{1,9}://)([^\s\"]*)", re.IGNORECASE)
# A parameter is shown only if it is known to be harmless, and is left out of the cache's name for
# the object only if it is known to be a signature.
_HARMLESS = {"id", "versionid", "download", "dl", "raw", "ref", "revision", "export", "format"}
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|signature|sig|se|st|expires|awsaccesskeyid|(access_|private_)?token", re.I
)


def is_url(source: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]{1,9}://", source, re.IGNORECASE))


def without_secrets(value: Any) -> Any:
    """Text, or JSON, with the user, password and query of each URL in it hidden."""
    if isinstance(value, dict):
        return {key: without_secrets(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_secrets, value))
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


@dataclass(frozen=True, repr=False)
class Url:
    scheme: str
    address: str  # with its credentials, and without the fragment
    sha256: str | None = None  # from `#sha256=…`
    path: str = ""  # from `#path=…`: a file or folder inside it

    def __str__(self) -> str:
        return without_secrets(self.address)

    @property
    def name(self) -> str:
        last = unquote(urlsplit(self.address).path).rstrip("/").rpartition("/")[2]
        return re.sub(r"[^\w.@+ -]+", "-", last).strip(". ")[-100:] or "download"

    @property
    def identity(self) -> list[str]:
        """The same for an object whose credentials have been renewed."""
        parts = urlsplit(self.address)
        kept = [p for p in parts.query.split("&") if not _SIGNATURE.fullmatch(p.partition("=")[0])]
        return [self.scheme, parts.netloc.rpartition("@")[2], parts.path.rstrip("/"), *kept]


def parse_url(text: str) -> Url:
    address, _, fragment = text.strip().partition("#")
    scheme, _, rest = address.partition("://")
    scheme, shown = scheme.lower(), without_secrets(text)
    if scheme not in SCHEMES:
        raise InputError(f"{shown}: a URL must start with https://, http://, s3:// or hf://.")
    try:
        parts = urlsplit(address)
        if not parts.hostname or (parts.port and scheme in ("s3", "hf")):
            raise ValueError
    except ValueError:
        parts = None
    if scheme in ("s3", "hf") and without_secrets(address).startswith(f"{scheme}://{HIDDEN}@"):
        where = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" if scheme == "s3" else "HF_TOKEN"
        raise InputError(f"{shown}: give the credentials in {where}, not in the URL.")
    if parts is None:
        raise InputError(f"{shown} is not a well-formed URL.")
    given = dict(parse_qsl(fragment.replace("+", "%2B"), keep_blank_values=True))
    for name in given.keys() - {"sha256", "path"}:
        raise InputError(f"{shown}: unknown '#{name}'. {suggest(name, ('sha256', 'path'))}")
    if not re.fullmatch(r"[0-9a-f]{64}", pin := given.get("sha256", "0" * 64).lower()):
        raise InputError(f"{shown}: sha256 should be 64 hexadecimal digits.")
    pin = pin if "sha256" in given else None
    return Url(scheme, f"{scheme}://{rest}", pin, given.get("path", ""))
