"""A dataset's stage with `from`: edit other datasets, as `data edit` does."""

import json
import re
import shutil

from ...artifacts.curation.editing import Editor
from ...artifacts.curation.edits_config import ID, Edits
from ...artifacts.curation.selecting import indices_of
from ...artifacts.datasets.info import counts
from ...artifacts.datasets.reader import open_dataset
from ...artifacts.store.journal import Journal
from ...rl_core.base.parsing import about
from ..workers.job import Job, Result

MAX_PINNED = 50


def compute(job: Job, journal: Journal) -> Result:
    stage, edits = job.stage, Edits(**job.stage.settings["edits"])
    roles = [f"from.{place}" for place in range(len(stage.inputs))]
    datasets = {stage.inputs[role]: open_dataset(job.input(role).path) for role in roles}
    shutil.rmtree(job.result_path, ignore_errors=True)  # of a run that was killed
    with about(stage.table):
        editor = Editor(datasets, edits, journal)
        digest = editor.write(job.result_path)
    _offer_ids(editor, stage.table, journal)
    return Result(digest, counts(open_dataset(job.result_path)))


def _offer_ids(editor: Editor, table: str, journal: Journal) -> None:
    """Said whenever the stage is computed, which is when its indices may have changed meaning."""
    if all(re.fullmatch(ID, name) for name in editor.edits.drop):
        return
    ids, dropped = editor.sources.ids, indices_of(editor.edits.drop, editor.sources, "drop")
    pinned = list(dict.fromkeys(ids[index] for index in sorted(dropped)))
    # An id would drop an episode's copies too.
    if len(pinned) <= MAX_PINNED and indices_of(pinned, editor.sources, "drop") == dropped:
        journal.notify(
            f"{table}.drop goes by index, so it drops other episodes if its source changes. "
            f"To pin these: drop = {json.dumps(pinned)}"
        )
