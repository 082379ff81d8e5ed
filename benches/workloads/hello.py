"""The `hello` workload: as little as a handler can do with its event."""


def handler(event: dict[str, str], context: object) -> dict[str, str]:
    return {"message": f"Hello, {event['name']}!"}
