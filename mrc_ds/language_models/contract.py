"""What is asked of a language model, and what comes back."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mrc_ds.documents.passages import size_of
from mrc_ds.system.files import value_digest
from mrc_ds.system.journal import Journal

_SIZE_OF_A_TOKEN = 4
_THOUGHTS = re.compile(r"\A.*</think>", re.DOTALL)


class Prompt(NamedTuple):
    """The instruction is ours. Users' text stands only in the turns."""

    instruction: str
    turns: tuple[str, ...]  # the user's and the model's in turn, ending with the user's
    most_tokens: int

    def messages(self) -> list[Any]:
        turns = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(self.turns)]
        return [{"role": "system", "content": self.instruction}, *turns]


class Reply(NamedTuple):
    text: str
    fault: str = ""  # why it cannot be used, in a few words by which it is counted

    @classmethod
    def of(cls, text: str, is_whole: bool) -> "Reply":
        return cls(_THOUGHTS.sub("", text).strip(), "" if is_whole else "cut off")


class LanguageModel:
    is_chat = True  # else it takes only the last turn, and gives one short text

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision

    def replies(self, prompts: Sequence[Prompt], journal: Path, doing: str) -> list[Reply]:
        """On all ranks together, each of which gets them all. Only what the journal's folder lacks is asked for."""
        raise NotImplementedError

    def release(self) -> None:
        """Frees what it holds on the device."""

    def keyed(self, prompts: Sequence[Prompt]) -> dict[str, Prompt]:
        return {self.key(prompt): prompt for prompt in prompts}

    def key(self, prompt: Prompt) -> str:
        return value_digest([self.name, self.revision, *prompt])

    def stored(self, prompts: Sequence[Prompt], replies: Mapping[str, Any]) -> list[Reply]:
        return [Reply(*replies[self.key(prompt)]) for prompt in prompts]

    def cost(self, prompts: Sequence[Prompt], journal: Path, followed: float = 0.0) -> dict[str, int]:
        """Of what is still to be asked, and of a like request that will follow the share `followed` of those.

        An endpoint's tokenizer is not known, so the tokens sent are an estimate.
        """
        done, keyed = Journal(journal), self.keyed(prompts)
        left = [prompt for key, prompt in keyed.items() if key not in done]
        counts = {
            "requests": len(left),
            "tokens_sent_about": sum(size_of(own.instruction + "".join(own.turns)) for own in left) // _SIZE_OF_A_TOKEN,
            "tokens_written_at_most": sum(prompt.most_tokens for prompt in left),
        }
        counts = {name: round(count * (1 + followed)) for name, count in counts.items()}
        return counts | {"answered_already": len(keyed) - len(left)}
