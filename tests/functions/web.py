import json


def handler(event, context):
    """Replies with the result that is in the query, or else with the event."""
    wanted = event.get("queryStringParameters", {}).get("result")
    return json.loads(wanted) if wanted else event
