"""The smallest useful Lambda function. Its handler is `app.handler`."""


def handler(event: dict[str, str], context: object) -> dict[str, str]:
    return {"message": f"Hello, {event.get('name', 'world')}!"}
