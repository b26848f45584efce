"""Tell an outage of MLflow's, which passes, from a fault that lasts."""

import re
import sqlite3

from ...rl_core.base.errors import DemoflowError, StageError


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


def causes(error: BaseException | None) -> list[BaseException]:
    """The error, then the one that it was raised from, and so on."""
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _diagnose(error: Exception) -> tuple[type[StageError], str]:
    from mlflow.exceptions import RestException
    from requests import exceptions as http
    from sqlalchemy.exc import OperationalError

    # Unless the server itself has named an error, MLflow keeps the status only in its message.
    found = re.search(r"(?:too many|error code) (\d{3}) ", str(error))
    status = int(found[1]) if found else None
    for cause in causes(error):  # MLflow wraps what went wrong
        match cause:
            case sqlite3.Error(sqlite_errorcode=sqlite3.SQLITE_FULL):
                return StageError, "The disk is full. Free some space (`demoflow gc` can)"
            case sqlite3.Error():
                is_busy = getattr(cause, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                return Outage if is_busy else StageError, str(cause)
            case http.SSLError():
                break
            case http.ConnectionError() | http.Timeout() | http.ChunkedEncodingError():
                return Outage, "it cannot be reached"
            case OperationalError() if not isinstance(cause.orig, sqlite3.Error):
                return Outage, "it cannot be reached"
            case http.HTTPError() if cause.response is not None:
                status = cause.response.status_code
            case RestException() if cause.error_code != "RESOURCE_DOES_NOT_EXIST":
                status = cause.get_http_status_code()
    if status in (401, 403):
        return StageError, (
            "it refuses these credentials. Check MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
        )
    if status in (408, 429, 502, 503, 504):
        return Outage, f"it is busy or restarting ({status})"
    if status == 500:
        return TransientError, "it answers with an error of its own (500). Its log has the cause"
    if status == 404:
        return StageError, "what answers there is not MLflow's API (404). Check the address"
    return StageError, (str(error).strip() or repr(error)).splitlines()[0][:300]
