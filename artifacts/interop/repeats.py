"""Find the sources that are listed twice: by another name, as a copy, or in a listed folder."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..datasets.reader import open_dataset
from ..store.content_hashes import files_in, hash_content
from .formats import aloha_files, format_of, table_files

# The folders that are read file by file, so that two of them can have some files in common.
SHARDS: dict[str, Callable[[Path], list[Path]]] = {
    "table": table_files,
    "aloha": lambda folder: list(aloha_files(folder).values()),
}


def distinct_sources(
    paths: Sequence[Path], warn: Callable[[Path, str], None]
) -> dict[Path, frozenset[Path]]:
    """The sources to read, in order, each with its files that an earlier one holds as well."""
    if len(paths) == 1:
        return {paths[0]: frozenset()}
    files = [_hashes(path) for path in paths]
    contents = [set(hashes.values()) for hashes in files]
    sources, taken = {}, set()
    for path, hashes, content in zip(paths, files, contents, strict=True):
        if content <= taken or any(content < other for other in contents):
            warn(path, "the other sources hold all of it, so it is read once.")
            continue
        sharded = format_of(path) in SHARDS
        sources[path] = frozenset(f for f, digest in hashes.items() if sharded and digest in taken)
        if sources[path]:
            warn(path, f"{len(sources[path]):,} of its files are in another source, and read once.")
        taken |= content
    return sources


def _hashes(path: Path) -> dict[Path, str]:
    if (format := format_of(path)) == "demoflow":  # whatever its provenance
        return {path: open_dataset(path).digest}
    if path.is_file():
        files = [path]
    else:
        files = SHARDS[format](path) if format in SHARDS else [path / n for n in files_in(path)]
    return {file: hash_content(file) for file in files}
