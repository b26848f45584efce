"""The demos stage with `demos.source`: import other tools' data."""

import shutil
from pathlib import Path

from ...artifacts.datasets.info import counts
from ...artifacts.datasets.reader import open_dataset
from ...artifacts.interop.import_options import ImportOptions
from ...artifacts.interop.importer import import_data
from ...artifacts.store.journal import Journal
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    settings = job.stage.settings
    # An import that was killed starts again: it is about as quick as finding its place would be.
    shutil.rmtree(job.result_path, ignore_errors=True)
    digest = import_data(
        [Path(source) for source in job.stage.details["sources"]],
        job.result_path,
        ImportOptions(**settings["options"]),
        job.env if "env" in settings else None,
        job.seed,
        journal,
    )
    return Result(digest, counts(open_dataset(job.result_path)))
