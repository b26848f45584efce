"""Write an export to a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ....rl_core.base.errors import InputError
from ....rl_core.base.monitor import Monitor
from ...store.new_folder import scratch_folder
from .file_systems import Remote, readable_errors
from .urls import Url

LAST = ("metadata.json", "info.json")  # what readers open first, so half an upload is no dataset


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
