"""A student whose `init` is a model from elsewhere: fetch that, and train as any other.

It is apart so that the registry's code is in no other student's key.
"""

import shutil

from ...artifacts.loading import policy_folder
from ...artifacts.policies.description import read_description
from ...artifacts.store.journal import Journal
from ...rl_core.base.errors import StageError
from ...rl_core.usercode.references import load_reference
from ..workers.job import Job, Result


def compute(job: Job, journal: Journal) -> Result:
    source, copy = job.stage.details["source"], job.init_path
    assert copy
    shutil.rmtree(copy, ignore_errors=True)
    with policy_folder(source, job.home) as folder:
        description = read_description(folder)
        for name in ("policy.json", *description["files"]):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, copy / name)
    if read_description(copy)["digest"] != job.stage.settings["init"]["digest"]:
        raise StageError(f"{source} changed while the experiment ran. Run again.")
    train = load_reference(job.stage.details["train"])
    result = train(job, journal)
    shutil.rmtree(copy)
    return result
