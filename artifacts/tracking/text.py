"""Users' text, as MLflow and its pages can take it."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from ...rl_core.estimation.config import MAX_OOD_SHARE

MAX_VALUE = 5000  # characters, in a tag or a description


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted names."""
    flat = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat


def as_key(name: str) -> str:
    """Within what MLflow accepts as the name of a metric, param or tag."""
    return re.sub(r"[^\w. -]|^\.+", "_", name)[:250] or "_"


def as_params(settings: Mapping[str, Any]) -> dict[str, str]:
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in flatten(settings).items()}
    return {as_key(name): text[:6000] for name, text in texts.items()}


def number(value: float | None) -> str:
    if value is None:
        return ""
    if (size := abs(value)) >= 1e9 or 1e-300 < size < 0.01:
        return f"{value:.4g}" if size > 1 else f"{value:.2g}"
    return f"{value:z.1f}" if size >= 10 else f"{value:z.2f}"


def short_score(metrics: Mapping[str, Any]) -> str:
    """Such as "0.98" or "OOD ≈213.0", for MLflow's narrow columns. Empty if there is none."""
    if metrics.get("estimated_return") is None:
        return number(metrics.get("mean_score"))
    warning = "OOD " if metrics["straying"] > MAX_OOD_SHARE else ""  # first, as the rest may be cut
    return f"{warning}≈{number(metrics['estimated_return'])}"


def markdown_text(text: str) -> str:
    """So that a name which the user typed stays text. MLflow's pages know only some escapes."""
    text = re.sub(r"[\\`*_\[\]|#~!]", lambda mark: f"\\{mark[0]}", " ".join(text.split()))
    return re.sub(r"[<>&$]", lambda mark: f"&#{ord(mark[0])};", text)


def page_link(words: str, page: str) -> str:
    """From one page of MLflow's UI to another, at whatever address it is served."""
    return f"[{markdown_text(words)}](#/{page}?workflowType=machine_learning)"


def version_link(uri: str) -> str:
    name, _, number = uri.removeprefix("models:/").rpartition("/")
    return page_link(uri, f"models/{name}/versions/{number}")


def with_lead(description: str, score: str, trials: str) -> str:
    """After a version's tags `score` and `trials`, in a few plain characters: the list of versions
    shows no more of a description.
    """
    counts = re.match(r"(\S+) of (\S+)", trials)
    lead = " · ".join(filter(None, [score, counts and f"{counts[1]}/{counts[2]} trials"]))
    return "\n\n".join(filter(None, [lead, description]))


def without_lead(description: str | None, scores: Collection[str]) -> str:
    lead, _, rest = (description or "").partition("\n\n")
    parts = lead.split(" · ")
    is_ours = all(part in scores or re.fullmatch(r"\S+/\S+ trials", part) for part in parts)
    return rest if is_ours else description or ""


def described(description: str | None, paragraphs: Mapping[str, str]) -> str:
    """With these paragraphs, by their headings, in place of their earlier forms.

    Whatever else somebody has written there stays.
    """
    ours = {f"**{heading}:** ": text for heading, text in paragraphs.items() if text}
    kept = [paragraph for paragraph in (description or "").split("\n\n") if paragraph]
    for heading, text in ours.items():
        place = next((i for i, old in enumerate(kept) if old.startswith(heading)), len(kept))
        kept[place : place + 1] = [heading + text]
    whole = "\n\n".join(kept)
    return whole if len(whole) <= MAX_VALUE else description or ""
