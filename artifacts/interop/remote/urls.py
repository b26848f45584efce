"""Read a source's URL. Imports nothing heavy."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from ....rl_core.base.errors import InputError, suggest
from ....rl_core.base.redaction import HIDDEN, redact

SCHEMES = ("https", "http", "s3", "hf")
# A parameter is left out of the cache's name for the object only if it is known to be a signature.
_SIGNATURE = re.compile(
    r"x-(amz|goog|oss)-.*|signature|expires|policy|key-pair-id|\w+access(key)?id|(\w+_)?token"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[estv])",  # Azure's
    re.IGNORECASE,
)


def is_url(source: str) -> bool:
    return bool(re.match(r"\s*[a-z][a-z0-9]{1,9}://", source, re.IGNORECASE))


@dataclass(frozen=True, repr=False)
class Url:
    scheme: str
    address: str  # with its credentials, and without the fragment
    sha256: str | None = None  # from `#sha256=…`
    path: str = ""  # from `#path=…`: a file or folder inside it

    def __str__(self) -> str:
        return redact(self.address)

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
    scheme, shown = scheme.lower(), redact(text)
    if scheme not in SCHEMES:
        raise InputError(f"{shown}: a URL must start with https://, http://, s3:// or hf://.")
    try:
        parts = urlsplit(address)
        if not parts.hostname or (parts.port and scheme in ("s3", "hf")):
            raise ValueError
    except ValueError:
        parts = None
    if scheme in ("s3", "hf") and redact(address).startswith(f"{scheme}://{HIDDEN}@"):
        where = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" if scheme == "s3" else "HF_TOKEN"
        raise InputError(f"{shown}: give the credentials in {where}, not in the URL.")
    if parts is None:
        raise InputError(f"{shown} is not a well-formed URL.")
    return Url(scheme, f"{scheme}://{rest}", *parse_fragment(fragment, shown))


def parse_fragment(fragment: str, source: str) -> tuple[str | None, str]:
    """Its `sha256` and its `path`."""
    given = dict(parse_qsl(fragment.replace("+", "%2B"), keep_blank_values=True))
    for name in given.keys() - {"sha256", "path"}:
        raise InputError(f"{source}: unknown '#{name}'. {suggest(name, ('sha256', 'path'))}")
    if not re.fullmatch(r"[0-9a-f]{64}", pin := given.get("sha256", "0" * 64).lower()):
        raise InputError(f"{source}: sha256 should be 64 hexadecimal digits.")
    return pin if "sha256" in given else None, given.get("path", "")


def check_pin(source: str, digest: str, pin: str | None) -> None:
    if pin not in (None, digest):
        raise InputError(
            f"{source} has sha256 {digest}, not the pinned {pin}. If it was changed on purpose, "
            "change the pin."
        )
