"""Another small function, with which `hello` shares what pages it can."""

import statistics


def handler(event: dict[str, list[float]], context: object) -> dict[str, float]:
    return {"mean": statistics.fmean(event["values"])}
