"""What each form does: it calls the function that its command calls."""

from collections.abc import Mapping
from typing import Any

from prefect.client.schemas.objects import State

from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError, suggest
from ...rl_core.base.parsing import parse
from ...tasks.runtime import Listener
from ..compare.promotion import promote, roll_back
from ..run.experiment_flow import run_in_flow
from ..run.model_flows import conclude
from ..run.sweep_flow import sweep_in_flow
from ..run.tune_flow import tune_in_flow
from ..settings.documents import setting_value
from ..settings.evaluate_options import EvaluateOptions
from .experiment_forms import RunForm, SweepForm, TuneForm
from .form import Form
from .model_forms import EvaluateForm, PromoteForm, RollbackForm

FORMS: dict[str, type[Form]] = {
    form.flow: form
    for form in (RunForm, SweepForm, TuneForm, EvaluateForm, PromoteForm, RollbackForm)
}


def read_form(flow: str, parameters: dict[str, Any], sources: Mapping[str, str]) -> Form:
    """`sources` are those of the experiments that are served, by the names that forms offer."""
    form = FORMS[flow].read(parameters)
    if not isinstance(form, SweepForm | TuneForm):
        return form
    if form.experiment not in sources:
        hint = suggest(form.experiment, sources)
        raise InputError(f"Experiment: '{form.experiment}' is not served. {hint}")
    return form.model_copy(update={"experiment": sources[form.experiment]})


def run_form(form: Form, workspace: Workspace, listener: Listener, cluster: str | None) -> State:
    """Call from inside a flow, which should return this state."""
    fields = form.model_dump(exclude={"model"})
    match form:
        case RunForm():
            return run_in_flow(**fields, listener=listener, cluster=cluster)
        case SweepForm():
            return sweep_in_flow(**fields, listener=listener)
        case TuneForm():
            return tune_in_flow(**fields, listener=listener, cluster=cluster)
        case EvaluateForm():
            from ..run.evaluating import evaluate_policy  # with torch

            changes = (change.partition("=") for change in form.env_kwargs)
            fields["env_kwargs"] = {k.strip(): setting_value(v.strip()) for k, _, v in changes}
            score = evaluate_policy(form.model, workspace, parse(EvaluateOptions, fields), listener)
            return conclude("evaluate", score, workspace)
        case PromoteForm():
            return conclude(
                "promote", promote(form.model, workspace, listener, **fields), workspace
            )
        case _:
            assert isinstance(form, RollbackForm)
            return conclude("rollback", roll_back(form.model, workspace), workspace)
