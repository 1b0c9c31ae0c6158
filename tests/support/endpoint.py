"""A mock of an OpenAI-compatible endpoint, on the loopback address."""

import json
from contextlib import contextmanager

from tests.support.serving import serving

JSON = {"Content-Type": "application/json"}


def completion(text, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return 200, json.dumps({"id": "1", "object": "chat.completion", "choices": [choice]}).encode(), JSON


def refusal(status, message="No."):
    return status, json.dumps({"error": {"message": message}}).encode(), JSON | {"retry-after-ms": 1}


@contextmanager
def endpoint(reply):
    """`reply(text)` is given the last turn, and gives a text or a whole response. Yields the URL and those turns."""
    asked = []

    def answer(_, body):
        asked.append(text := json.loads(body)["messages"][-1]["content"])
        found = reply(text)
        return completion(found) if isinstance(found, str) else found

    with serving(None, answer) as url:
        yield f"{url}/v1", asked


def by_its_last_word(text):
    """A question on the sentence, whose answer is its last word. Asked a question, it finds no answer."""
    if "Sentence: " not in text:
        return "NONE"
    *words, last = text.rpartition("Sentence: ")[2].rstrip(".").split()
    return f"Question: {' '.join(words[:12])} what?\nAnswer: {last}"
