"""Describe a promotion or a rollback: who is champion now, and why."""

from collections.abc import Iterable, Iterator

from .description import Block, Description, Heading, Links, Table
from .documents import Champion, Decision, Rollback
from .tables import number

SHOWN_TASKS = 10


def describe_promotion(decision: Decision) -> Description:
    candidate, previous = decision["candidate"], decision["previous"]
    if decision["promoted"]:
        headline = (
            f"{candidate} is now the champion{f', in place of {previous}' if previous else ''}."
        )
    elif decision["challenger"]:
        headline = f"{candidate} is now the challenger. {previous} stays the champion."
    elif previous is None:
        headline = f"{candidate} is not promoted. There is no champion."
    elif previous != candidate:
        headline = f"{candidate} is not promoted over {previous}, which stays the champion."
    else:
        headline = f"{candidate} is the champion already."
        return Description(headline, [Heading(headline), _links(candidate)])
    blocks: list[Block] = [Heading(headline), decision["reason"]]
    if tasks := (decision["test"] or {}).get("tasks"):
        rows = [
            {"task": task["name"], "episodes": str(task["episodes"])}
            | {side: number(task[side]) for side in ("candidate", "champion")}
            for task in tasks[:SHOWN_TASKS]
        ]
        blocks += ["The tasks on which it gained least:", Table.of(rows)]
    return Description(headline, [*blocks, _links(candidate, previous)])


def describe_rollback(result: Rollback) -> Description:
    now = f"{result['champion']} is the champion again" if result["champion"] else "There is none"
    headline = f"{result['previous']} is no longer the champion. {now}."
    return Description(headline, [headline, _links(result["champion"], result["previous"])])


def champion_blocks(champions: Iterable[Champion]) -> Iterator[Block]:
    for champion in champions:
        yield Heading(f"{champion['model_uri']} is the champion.")
        score = f" Its score: {score}." if (score := champion.get("score")) else ""
        yield f"Decided earlier: {champion['reason']}{score}"


def _links(*uris: str | None) -> Links:
    return Links("Versions", {uri: uri for uri in uris if uri})
