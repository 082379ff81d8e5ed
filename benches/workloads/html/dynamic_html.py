"""Renders a page of some 300 orders with Jinja."""

import random
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

ITEMS = ["nuts & bolts", "<input> tray", "lamp", "kettle", "rope"]
LOADER = FileSystemLoader(Path(__file__).parent)
PAGE = Environment(loader=LOADER, autoescape=True).get_template("page.html")


def handler(event: dict[str, int], context: object) -> dict[str, str]:
    draw = random.Random(event["seed"])
    count = draw.randint(225, 375)
    orders = [{"item": draw.choice(ITEMS), "price": draw.uniform(1, 100)} for _ in range(count)]
    return {"html": PAGE.render(customer=f"customer {event['seed']}", orders=orders)}
