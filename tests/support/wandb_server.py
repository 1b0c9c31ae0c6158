"""As much of a W&B server as its client needs to log in, and to create, resume and upload a run."""

import json
from contextlib import contextmanager

from tests.support.serving import serving

PROJECT = {"name": "mrc-ds", "entity": {"name": "team"}}


def _answer(operation, name, histories):
    lines = histories.get(name, [])
    run = {"id": name, "name": name, "displayName": name, "project": PROJECT, "historyLineCount": len(lines)}
    if operation == "UpsertBucket":
        return {"upsertBucket": {"bucket": run}}
    if operation == "RunResumeStatus" and lines:
        stored = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "eventsLineCount": 0, "logLineCount": 0}
        stored |= {"config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
        return {"model": {"bucket": run | stored}}
    if operation == "CreateRunFiles":
        return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": []}}
    return {"viewer": {"id": "1", "entity": "team", "username": "user"}}


@contextmanager
def wandb_server():
    """Yields its URL, and the lines of each run's history by the run's id."""
    histories = {}

    def on_post(path, body):
        request = json.loads(body)
        if path == "/graphql":
            name = (request.get("variables") or {}).get("name")
            return 200, json.dumps({"data": _answer(request.get("operationName"), name, histories)}).encode()
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):  # /files/ENTITY/PROJECT/RUN/file_stream
            start, lines = chunk["offset"], chunk["content"]
            histories.setdefault(path.split("/")[-2], [])[start : start + len(lines)] = lines
        return 200, b"{}"

    with serving(lambda _: (404, b""), on_post) as url:
        yield url, histories
