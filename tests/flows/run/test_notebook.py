"""The example notebook, in a real Jupyter kernel with no server configured."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

NOTEBOOK = Path(__file__).parents[3] / "examples" / "quickstart.ipynb"


@pytest.mark.slow
def test_it_runs_with_no_warning_and_shows_its_tables(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    # A coroutine that was never awaited warns only when it is collected.
    notebook.cells.append(nbformat.v4.new_code_cell("import gc; gc.collect();"))
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path))

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    printed = "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    assert not re.search(r"warning\b|traceback|flow run", printed, re.IGNORECASE), printed
    table, frame, same_actions = results
    shown = ElementTree.fromstring(f"<body>{table['text/html']}</body>").find(".//table")
    headings, *rows = ([cell.text for cell in row] for row in shown.iter("tr"))
    models = {row[headings.index("policy")]: row[headings.index("model")] for row in rows}
    assert models["bc"] == "models:/quickstart-bc/1"
    assert re.search(r"expert +(4[5-9]\d|500)", frame["text/plain"])
    assert int(re.search(r"as the expert did on (\d+)%", printed)[1]) > 90
    assert same_actions["text/plain"] == "True"
