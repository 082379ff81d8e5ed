"""As little as a handler can do with its event."""


def handler(event: dict[str, int], context: object) -> dict[str, str]:
    return {"message": f"Hello, visitor number {event['seed']}!"}
