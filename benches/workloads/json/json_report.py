"""Parses some 200 KB of JSON, and writes it out again with indents."""

import hashlib
import json


def record(number: int) -> dict[str, object]:
    place = {"city": f"town {number % 97}", "at": [number / 7, -number / 3]}
    return {"id": number, "name": f"user {number}", "tags": ["a", "b", "ç"], "place": place}


RECORDS = [json.dumps(record(number)) for number in range(4000)]


def handler(event: dict[str, int], context: object) -> dict[str, object]:
    first, count = event["seed"] * 53 % 2000, 1125 + event["seed"] * 211 % 750
    records = json.loads(f"[{','.join(RECORDS[first : first + count])}]")
    text = json.dumps(records, indent=2, sort_keys=True).encode()
    return {"records": len(records), "sha256": hashlib.sha256(text).hexdigest()}
