"""Another small function, with which `hello` shares what pages it can."""

import statistics


def handler(event: dict[str, int], context: object) -> dict[str, float]:
    return {"mean": statistics.fmean([event["seed"], 1])}
