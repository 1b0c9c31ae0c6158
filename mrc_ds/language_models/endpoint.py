"""A chat model behind an OpenAI-compatible endpoint. The official client retries, and heeds the server's limits."""

import logging
import os
from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mrc_ds.language_models.contract import LanguageModel, Prompt, Reply
from mrc_ds.settings.generation import CONCURRENCY, TIMEOUT
from mrc_ds.system import ranks, signals
from mrc_ds.system.errors import Failure, UserError, first_line
from mrc_ds.system.extras import require_extra
from mrc_ds.system.journal import Journal
from mrc_ds.system.progress import progress

log = logging.getLogger(__name__)

_RETRIES = 6
_KEY = "OPENAI_API_KEY"
_OF_ONE_REQUEST = (400, 413, 422)  # such as a text that is too long, or that a filter has stopped
_MOST_FAULTS_IN_A_ROW = 20


class _NoReply(Exception):
    """One request has failed, and the next may not. It is not kept, so the same command tries it again."""


class Endpoint(LanguageModel):
    def __init__(self, name: str, url: str, concurrency: int = CONCURRENCY, timeout: float = TIMEOUT) -> None:
        super().__init__(name)
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = urlsplit("")
        if "@" in url or parts.query:
            raise UserError(f"--endpoint must hold no password and no query. Put the key in {_KEY}.")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UserError(f"--endpoint must be a URL such as http://127.0.0.1:8000/v1, not {url!r}.")
        if concurrency < 1 or timeout <= 0:
            raise UserError("--concurrency and --timeout must be above 0.")
        require_extra("generate", "openai")
        self.url, self.concurrency, self.timeout = url, concurrency, timeout

    def replies(self, prompts: Sequence[Prompt], journal: Path, doing: str) -> list[Reply]:
        with signals.deferred():
            found = ranks.on_main(lambda: self._replies(prompts, Journal(journal), doing))
            signals.stop_if_asked()
        return found

    def _replies(self, prompts: Sequence[Prompt], journal: Journal, doing: str) -> list[Reply]:
        """Each reply is on the disk as soon as it is here. After a signal or a failure, those under way are awaited."""
        keyed = self.keyed(prompts)
        waiting = [key for key in reversed(keyed) if key not in journal]
        log.info("%s: %d of %d requests are left.", doing, len(waiting), len(keyed))
        running: dict[Future[Reply], str] = {}
        failed: dict[str, Reply] = {}
        failure, in_a_row = None, 0
        with (
            self._client() as client,
            ThreadPoolExecutor(self.concurrency) as pool,
            progress(doing, len(keyed), "requests", len(keyed) - len(waiting)) as advance,
        ):
            while True:
                while waiting and len(running) < self.concurrency and not (failure or signals.received()):
                    running[pool.submit(self._ask, client, keyed[waiting[-1]])] = waiting[-1]
                    waiting.pop()
                if not running:
                    break
                for done in wait(running, return_when=FIRST_COMPLETED).done:
                    key = running.pop(done)
                    try:
                        journal.add({key: done.result()})
                        in_a_row = 0
                    except _NoReply as error:
                        if not failed:
                            log.warning("A request has failed, as %s.", error)
                        failed[key], in_a_row = Reply("", "request failed"), in_a_row + 1
                        if in_a_row >= min(_MOST_FAULTS_IN_A_ROW, len(keyed)):
                            failure = Failure(f"{in_a_row} requests in a row have failed, the last as {error}.")
                    except Failure as error:
                        failure = error
                    advance(1)
        if failure:
            raise type(failure)(f"{failure} The replies so far are kept, and the same command goes on.")
        return [] if waiting else self.stored(prompts, ChainMap(failed, journal))  # type: ignore[arg-type]

    def _client(self) -> Any:
        """It follows no redirect, as that would send the text to an address that the user has not named."""
        import openai

        key = os.environ.get(_KEY, "").strip() or "none"
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{_KEY} holds a line break, or a character that no key has.")
        return openai.OpenAI(
            base_url=self.url,
            api_key=key,
            timeout=self.timeout,
            max_retries=_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def _ask(self, client: Any, prompt: Prompt) -> Reply:
        import openai

        def hidden(text: str) -> str:
            return text.replace(client.api_key, "[the key]") if len(client.api_key) > len("none") else text

        try:
            choice = client.chat.completions.create(
                model=self.name, messages=prompt.messages(), temperature=0, max_completion_tokens=prompt.most_tokens
            ).choices[0]
            if choice.finish_reason == "content_filter" or getattr(choice.message, "refusal", None):
                return Reply("", "refused")
            return Reply.of(hidden(choice.message.content or ""), choice.finish_reason != "length")
        except openai.APIStatusError as error:
            if error.status_code in (401, 403):  # the server's own words may quote a part of the key
                raise UserError(f"{self.url} refuses the key, with status {error.status_code}. Set {_KEY}.") from None
            said = f"{self.url} answered with status {error.status_code}: {hidden(first_line(error))[:300]}"
            if error.status_code in _OF_ONE_REQUEST:
                raise _NoReply(said) from None
            advice = "Lower --concurrency." if error.status_code == 429 else "Check --endpoint and --model."
            raise Failure(f"{said.rstrip('.')}. {advice}") from None
        except openai.APITimeoutError:
            raise Failure(f"{self.url} gave no reply in {self.timeout:g} s. Raise --timeout.") from None
        except openai.APIConnectionError:
            raise Failure(f"{self.url} cannot be reached. Check --endpoint, and that its server runs.") from None
        except (openai.APIError, ValueError, LookupError, AttributeError, TypeError):
            raise _NoReply(f"the reply of {self.url} is no chat completion") from None
