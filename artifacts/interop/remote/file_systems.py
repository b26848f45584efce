"""List, read and write the objects at a URL, through fsspec."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from ....rl_core.base.errors import DemoflowError, InputError, StageError, missing_extra
from ....rl_core.base.monitor import Monitor
from ....rl_core.base.redaction import redact
from ...store.new_folder import scratch_folder
from .urls import CREDENTIALS, Url

BLOCK_BYTES = 8 * 2**20
SILENT_SECONDS = 60  # that a server may send nothing for
LAST = ("metadata.json", "info.json")  # what readers open first, so half an upload is no dataset


@dataclass(frozen=True)
class RemoteFile:
    path: str  # as its file system names it
    size: int | None
    version: str | None  # changes with the content; None if the server gives no way to tell


class Remote:
    def __init__(self, url: Url) -> None:
        self.url, self.web = url, url.scheme in ("http", "https")
        try:
            self.system = _file_system(url)
        except ImportError as error:
            raise missing_extra(f"Reading or writing {url}", "remote") from error

    def files(self) -> dict[str, RemoteFile]:
        """By their paths in the folder. A single file has the path ""."""
        self.system.invalidate_cache()
        about = self.system.info(self.url.address)
        if about["type"] != "directory":
            return {"": RemoteFile(self.url.address, about["size"], _version(about))}
        root = about["name"].rstrip("/") + "/"
        found = {
            path.removeprefix(root): RemoteFile(path, file["size"], _version(file))
            for path, file in sorted(self.system.find(self.url.address, detail=True).items())
            if file["type"] == "file" and not path.endswith("/")  # S3's marks for empty folders
        }
        if not found:
            raise FileNotFoundError
        return found

    def copy(self, file: RemoteFile, part: Path) -> Iterator[int]:
        """Resumes from what `part` holds, if it can. Yields its size as it grows."""
        size = part.stat().st_size if file.version and part.exists() else 0
        if size and size == file.size:
            return
        options: dict[str, Any] = {"block_size": BLOCK_BYTES, "cache_type": "none"}
        if self.web:
            headers = {"Accept-Encoding": "identity"}
            if size:
                headers["Range"] = f"bytes={size}-"
            options = {"block_size": 0, "size": file.size, "headers": headers}
        with self.system.open(file.path, **options) as stream, part.open("ab") as output:
            if not self.web:
                stream.seek(size)
            elif stream.r.status != 206:  # the server ignored the range
                size = 0
            output.truncate(size)
            while block := stream.read(BLOCK_BYTES):
                size += output.write(block)
                yield size
        if file.size not in (None, size):
            if size > (file.size or 0):
                part.unlink()
            raise ConnectionError(f"{size:,} bytes came, not {file.size:,}")


def _file_system(url: Url) -> Any:
    """A new one each time, as they remember listings, and a scheduled run must see changes."""
    import fsspec

    if url.scheme == "hf":
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when it is imported
        from huggingface_hub import HfFileSystem

        return HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True)
    if url.scheme == "s3":
        import botocore.session

        anonymous = botocore.session.Session().get_credentials() is None  # for public buckets
        return fsspec.filesystem("s3", anon=anonymous, skip_instance_cache=True)
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
    return fsspec.filesystem(
        "http",
        client_kwargs={"timeout": timeout, "trust_env": True},  # proxies, and ~/.netrc
        encoded=url.address.isascii() and " " not in url.address,  # a signature covers its spelling
        skip_instance_cache=True,
    )


def _version(about: dict[str, Any]) -> str | None:
    if tag := about.get("ETag") or about.get("blob_id") or about.get("xet_hash"):
        return f"{tag} {about['size']}"
    # A date counts whole seconds, so it says nothing until its second has passed.
    date = about.get("Last-Modified")
    settled = date and parsedate_to_datetime(date).timestamp() + 1 <= time.time()
    return f"{date} {about['size']}" if settled else None


@contextmanager
def readable_errors(doing: str, url: Url) -> Iterator[None]:
    """Each client has errors of its own, and they quote the URL. So they are not chained."""
    try:
        yield
    except DemoflowError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        status = getattr(cause or error, "status", None)
        if isinstance(error, PermissionError) or status in (401, 403):
            way_in = CREDENTIALS[url.scheme]
            raise InputError(f"Cannot {doing} {url}: access is denied. {way_in}") from None
        # fsspec calls any failure of a web server "not found", with the real one as its cause.
        missing = isinstance(error, FileNotFoundError) and not (cause and "http" in url.scheme)
        if missing or status == 404:
            raise InputError(f"Cannot {doing} {url}: there is nothing there.") from None
        said = f"status {status}" if status else str(cause or error) or repr(cause or error)
        said = redact(said)[:300].rstrip(".")
        raise StageError(f"Cannot {doing} {url}: {said}. Run again to go on.") from None


@contextmanager
def uploading(url: Url, monitor: Monitor) -> Iterator[Path]:
    """Make the folder that this names. It is copied to the URL if the block ends well."""
    if url.scheme != "s3":
        raise InputError(f"{url}: an export goes to a folder or to s3://.")
    with readable_errors("write to", url):
        system = Remote(url).system
        if system.find(url.address):
            raise InputError(f"{url} already exists. Choose another name, or remove it first.")
    with scratch_folder() as scratch:
        yield (folder := scratch / url.name)
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        files.sort(key=lambda path: path.name in LAST)
        total, done, written = sum(path.stat().st_size for path in files), 0, []
        try:
            with readable_errors("write to", url):
                for path in files:
                    target = f"{url.address.rstrip('/')}/{path.relative_to(folder).as_posix()}"
                    system.put_file(str(path), target)
                    written.append(target)
                    monitor.progress(done := done + path.stat().st_size, total)
        except BaseException:
            with suppress(Exception):  # so that the same command can be given again
                for target in written:
                    system.rm_file(target)
            raise
