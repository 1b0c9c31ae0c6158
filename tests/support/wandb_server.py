"""As much of a W&B server as its client needs to log in, to create, resume and upload a run, and to save a view."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.serving import serving

PROJECT = {"name": "mrc-ds", "entity": {"name": "team"}}


def _answer_of_views(operation, variables, views):
    """As on the real server, a view that is saved without an id is a new one."""
    if operation == "View":
        found = [id for id, view in views.items() if view["name"] == variables["viewName"]]
        return {"project": {"allViews": {"edges": [{"node": {"id": id}} for id in found]}}}
    id = variables.get("id") or f"view{len(views)}"
    views[id] = variables
    return {"upsertView": {"view": {"id": id, "name": variables["name"]}}}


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
    flags = json.dumps({"code_saving_enabled": True})  # a preference of the account
    return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": flags}}


@contextmanager
def wandb_server():
    """Yields its `url`, the `histories` of the runs and the `views` by their ids, and all `bodies` sent to it."""
    histories, views, bodies = {}, {}, []

    def on_post(path, body):
        bodies.append(body)
        request = json.loads(body)
        if path == "/graphql":
            variables = request.get("variables") or {}
            operation = request.get("operationName") or re.search(r"\w+ +(\w*)", request["query"])[1]
            if operation in ("View", "UpsertView2"):
                return 200, json.dumps({"data": _answer_of_views(operation, variables, views)}).encode()
            return 200, json.dumps({"data": _answer(operation, variables.get("name"), histories)}).encode()
        if chunk := request.get("files", {}).get("wandb-history.jsonl"):  # /files/ENTITY/PROJECT/RUN/file_stream
            start, lines = chunk["offset"], chunk["content"]
            histories.setdefault(path.split("/")[-2], [])[start : start + len(lines)] = lines
        return 200, b"{}"

    with serving(lambda _: (404, b""), on_post) as url:
        yield SimpleNamespace(url=url, histories=histories, views=views, bodies=bodies)
