"""Tell an outage of MLflow's, which passes, from a fault that lasts."""

import re
import sqlite3

from ...rl_core.base.errors import DemoflowError, StageError

_BUSY = ("REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED", "TEMPORARILY_UNAVAILABLE")
_REFUSED = ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED")


class TransientError(StageError):
    """It may be worth trying again."""


class Outage(TransientError):
    """MLflow is away or busy, through no fault of what it was asked."""


def failure_of(error: Exception, uri: str) -> DemoflowError:
    if isinstance(error, DemoflowError):
        return error
    kind, cause = _diagnose(error)
    message = f"MLflow at {uri} failed: {cause.rstrip('.')}."
    return kind(re.sub(r"(?<!sqlite)://\S*@", "://", message))  # without any password


def is_refusal(error: Exception) -> bool:
    """Whether MLflow works, and will not have this one record."""
    return getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE"


def _diagnose(error: Exception) -> tuple[type[StageError], str]:
    """MLflow wraps what went wrong, and gives the HTTP status only in its words."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    text, code = str(error), getattr(error, "error_code", None)
    kinds = {base.__name__ for cause in causes for base in type(cause).__mro__}
    match = re.search(r"too many (\d{3}) error|error code (\d{3}) !=|^(\d{3}) \w+ Error", text)
    status = int(match[match.lastindex or 0]) if match else None

    if local := next((cause for cause in causes if isinstance(cause, sqlite3.Error)), None):
        return Outage if "is locked" in str(local) else StageError, str(local)
    if status in (401, 403) or code in _REFUSED:
        return StageError, (
            "it refuses these credentials. Check MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
        )
    if status in (408, 429, 502, 503, 504) or code in _BUSY:
        return Outage, f"it is busy or restarting ({status or code})"
    if status == 500 or ("RestException" in kinds and code == "INTERNAL_ERROR"):
        return TransientError, "it answers with an error of its own (500). Its log has the cause"
    if status == 404:
        return StageError, "what answers there is not MLflow's API (404). Check the address"
    broken = {"ConnectionError", "Timeout", "ChunkedEncodingError", "OperationalError"}
    if kinds & broken and "SSLError" not in kinds:
        return Outage, "it cannot be reached"
    return StageError, (text.strip() or type(error).__name__).splitlines()[0][:300]
