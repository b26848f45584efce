"""Read a source's URL. Imports nothing heavy."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from ....rl_core.base.errors import InputError, suggest
from ....rl_core.base.redaction import HIDDEN, redact

# Each scheme, and where its credentials come from.
CREDENTIALS = {
    "https": "Give a signed URL, or a login in ~/.netrc.",
    "http": "Give a signed URL, or a login in ~/.netrc.",
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
    "hf": "Set HF_TOKEN.",
}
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
    if scheme not in CREDENTIALS:
        raise InputError(f"{shown}: a URL must start with https://, http://, s3:// or hf://.")
    if scheme in ("s3", "hf") and redact(address).startswith(f"{scheme}://{HIDDEN}@"):
        raise InputError(f"{shown} holds credentials. {CREDENTIALS[scheme]}")
    try:
        host = urlsplit(address).hostname
    except ValueError:
        host = None
    if not host:
        raise InputError(f"{shown} is not a well-formed URL.")
    return Url(scheme, f"{scheme}://{rest}", *parse_fragment(fragment, shown))


def parse_fragment(fragment: str, source: str) -> tuple[str | None, str]:
    """Its `sha256` and its `path`."""
    given = dict(parse_qsl(fragment.replace("+", "%2B"), keep_blank_values=True))
    for name in given.keys() - {"sha256", "path"}:
        raise InputError(f"{source}: unknown '#{name}'. {suggest(name, ('sha256', 'path'))}")
    pin = given["sha256"].lower() if "sha256" in given else None
    if pin is not None and not re.fullmatch(r"[0-9a-f]{64}", pin):
        raise InputError(f"{source}: sha256 should be 64 hexadecimal digits.")
    return pin, given.get("path", "")


def check_pin(source: str, digest: str, pin: str | None) -> None:
    if pin not in (None, digest):
        raise InputError(
            f"{source} has sha256 {digest}, not the pinned {pin}. If it was changed on purpose, "
            "change the pin."
        )
