"""Write a page that a run links to: `python -m … WORKSPACE KIND ID FOLDER`. Prints any refusal."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from ...artifacts.store.files import write_atomically
from ...artifacts.store.outputs import Slot
from ...artifacts.store.reports import kept_results
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.child_process import exit_with_parent
from ...rl_core.base.errors import DemoflowError, InputError
from ...tasks.runtime import Listener

REPORT_EPISODES = 10


def write_report(workspace: Workspace, results_id: str, folder: Path) -> None:
    from ..report.sections import report_page

    name, variants = kept_results(workspace, results_id)
    page = report_page(name, variants, workspace, REPORT_EPISODES, False, Listener())
    write_atomically(folder / "index.html", page.encode())


def write_dataset(workspace: Workspace, key_and_digest: str, folder: Path) -> None:
    from ..view.page import write_view

    key, _, digest = key_and_digest.partition("-")
    output = Slot(workspace, "demos", key).usable() if key else None
    if output is None or output.ref.digest != digest:
        raise InputError("This dataset has been deleted or replaced. Run its experiment again.")
    write_view(output.path, folder)


def main() -> None:
    exit_with_parent()
    root, kind, name, folder = sys.argv[1:]
    shutil.rmtree(folder, ignore_errors=True)  # of a try that failed
    write = write_report if kind == "report" else write_dataset
    try:
        with contextlib.redirect_stdout(sys.stderr):
            write(Workspace(Path(root)), name, Path(folder))
    except DemoflowError as error:
        print(error, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
