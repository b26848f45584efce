"""What `run_experiment` returns."""

from typing import TYPE_CHECKING, Any, cast

from ..terminal.description import as_html
from ..terminal.documents import RunDocument
from ..terminal.run_description import describe_run

if TYPE_CHECKING:
    import pandas


class RunResult(dict[str, Any]):
    """The dict that `demoflow run --json` prints. A notebook shows what the terminal does."""

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each of `scores` or `estimates`; or else for each student, with its metrics."""
        import pandas

        students = [
            {"policy": stage["name"], "seed": stage["seed"], "model_uri": stage["model_uri"]}
            | stage["metrics"]
            for stage in self["stages"]
            if stage["kind"] == "student"
        ]
        table = pandas.DataFrame(self["scores"] or self.get("estimates") or students)
        first = [name for name in ("policy", "seed", "protocol", "mean_return") if name in table]
        return table.reindex(columns=[*first, *table.columns.drop(first)])

    def _repr_html_(self) -> str:
        return as_html(describe_run(cast(RunDocument, self)).blocks)
