"""Draws a picture straight into a region, and has the other two examples work on it and its title.

pip install -r requirements.txt --target .
quickmatch deploy .
"""

from typing import Any

import numpy
import quickmatch


def brightest_count(side: int) -> int:
    with (
        quickmatch.connect("histogram", 7000) as histogram,
        quickmatch.Region(side * side) as region,
    ):
        picture = numpy.frombuffer(region.view, numpy.uint8).reshape(side, side)
        numpy.fill_diagonal(picture, 255)
        histogram.give(region)
        if (answer := histogram.take()) is None:
            raise ConnectionError("the histogram did not answer")
        with answer:
            return int(numpy.frombuffer(answer.view, "<u8")[255])


def shout(text: bytes) -> str:
    with quickmatch.connect("shout", 7000) as service:
        message = service.buffer(len(text))
        message.view[:] = text
        service.give(message)
        # A plain read works on the same connection.
        return service.recv(len(text)).decode()


def handler(event: dict[str, Any], context: object) -> dict[str, Any]:
    return {
        "title": shout(event.get("title", "a diagonal").encode()),
        "white_pixels": brightest_count(event.get("side", 2048)),
    }
