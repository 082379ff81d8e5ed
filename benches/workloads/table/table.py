"""Renders a table of some 100 rows and 20 columns with Chameleon."""

import random

from chameleon import PageTemplate

TABLE = PageTemplate(
    """<table><tr tal:repeat="row rows"><td tal:repeat="cell row"
    class="column-${repeat.cell.index}" tal:content="cell"/></tr></table>"""
)
TABLE.cook_check()


def handler(event: dict[str, int], context: object) -> dict[str, str]:
    draw = random.Random(event["seed"])
    rows = [draw.choices(range(1000), k=20) for _ in range(draw.randint(75, 125))]
    return {"html": TABLE.render(rows=rows)}
