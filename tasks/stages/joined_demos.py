"""A dataset of several tasks: join each one's recording, and give the episodes their sentences.

So a recording's key holds no instruction, and rewording one only runs this again.
"""

import shutil
from dataclasses import replace

from ...artifacts.datasets.info import counts
from ...artifacts.datasets.reader import open_dataset
from ...artifacts.datasets.writer import DatasetWriter
from ...artifacts.store.journal import Journal
from ...rl_core.base.alignment import align, merge_schemas
from ..stage import task_role
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    instructions: dict[str, list[str]] = job.stage.settings["sentences"]
    paths = {name: job.input(task_role(name)).path for name in instructions}
    parts = {name: open_dataset(path) for name, path in paths.items()}
    schema = merge_schemas({f"the task '{name}'": part.schema for name, part in parts.items()})
    extras = set.intersection(*(set(part.extras) for part in parts.values()))  # experts may differ
    provenance = {"tasks": {n: p.provenance | {"digest": p.digest} for n, p in parts.items()}}
    stack = min(part.frame_stack for part in parts.values())
    total = sum(int(part.lengths.sum()) for part in parts.values())

    shutil.rmtree(job.result_path, ignore_errors=True)  # what a killed run left
    path = job.result_path
    with DatasetWriter(path, schema=schema, frame_stack=stack, provenance=provenance) as writer:
        for name, sentences in instructions.items():
            part = parts.pop(name)  # which frees the arrays that it has read, in its turn
            alignment = align(part.schema, schema, (f"the task '{name}'", "the other tasks"))
            if len(part) < len(sentences):
                journal.warn(
                    f"The task '{name}' has {len(sentences)} instructions, and only {len(part)} "
                    f"episodes to use them in. Raise {job.stage.table}.steps."
                )
            for index, episode in enumerate(part):
                kept = {key: values for key, values in episode.extras.items() if key in extras}
                # A student's episodes have the sentence that it was told.
                sentence = episode.task or sentences[index % len(sentences)]
                writer.add(alignment.episode(replace(episode, extras=kept, task=sentence)))
                journal.progress(writer.steps, total)
    return Result(writer.digest, counts(open_dataset(path)) | {"tasks": len(instructions)})
