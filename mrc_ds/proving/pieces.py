"""All that `mrc-ds prove` runs, the most valuable first. As a module, it runs one piece."""

import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mrc_ds.proving import checks, kernels, large, memory_limits, speed
from mrc_ds.proving.report import Row
from mrc_ds.proving.workloads import GPU, Options
from mrc_ds.system.files import write_json
from mrc_ds.system.logs import show_logs

DEFAULT_SHAPES = ("base", "large", "modernbert") if GPU else ("small", "modernbert")


class Piece(NamedTuple):
    name: str
    run: Callable[[Options], list[Row]]
    needs: tuple[Literal["model", "data"], ...] = ("model", "data")
    resumes: bool = False  # it saves when its time is up, and goes on in the next round


def all_pieces(shapes: Sequence[str] = DEFAULT_SHAPES) -> list[Piece]:
    def timed(shape: str, *contenders: str) -> list[Piece]:
        return [Piece(f"speed-{shape}-{name}", partial(speed.rows, shape, name)) for name in contenders]

    def raced(shape: str) -> list[Piece]:
        ours = ("span", "span-padded") if shape == "modernbert" else ("esp",) if GPU else ("span",)
        return timed(shape, *ours, "peer-deepspeed", "peer", "peer-compiled")

    def trial(name: str, shape: str, head: str, **changes: Any) -> Piece:
        return Piece(f"trial-{name}", partial(checks.trial_rows, shape, head, **changes))

    def runs(name: str, shape: str, model: dict) -> Piece:
        return Piece(f"runs-{name.lower().replace(' ', '-')}", partial(checks.run_rows, name, shape, model), ("model",))

    first, *others = shapes
    tried, modern, decoder = ("base", "modernbert", "decoder") if GPU else ("tiny", "tiny-modernbert", "tiny-decoder")
    raced_first = raced(first)
    variants = [name for name in speed.OURS if GPU or name in speed.HEADS]
    return [
        Piece("attention", checks.attention_rows, ()),
        Piece("pooling", checks.pooling_rows, ()),
        trial("esp", tried, "esp"),
        runs("ESP", "tiny", {"head": "esp"}),
        *raced_first,
        runs("XLRC", "tiny", checks.FLAGSHIP),
        trial("xlrc", tried, "esp+xlrc"),
        Piece("accuracy", checks.accuracy_rows, resumes=True),
        Piece("two-ranks", checks.two_rank_rows, ("model",)),
        Piece("silent-rank", checks.silent_rank_rows, ()),
        runs("ModernBERT", "tiny-modernbert", {"head": "esp"}),
        trial("modernbert", modern, "esp"),
        runs("decoder", "tiny-decoder", {"head": "esp"}),
        runs("decoder bf16", "tiny-decoder", {"head": "esp", "precision": "bf16"}),
        runs("LoRA", "tiny-decoder", {"head": "esp", "lora_rank": 4}),
        runs("LoRA bf16", "tiny-decoder", {"head": "esp", "lora_rank": 4, "precision": "bf16"}),
        trial("decoder", decoder, "esp"),
        trial("lora", decoder, "esp", lora_rank=16),
        *(piece for shape in others for piece in raced(shape)),
        Piece("speed-pooling", kernels.rows),
        Piece("memory-xlrc", memory_limits.xlrc_rows, ("model",)),
        Piece("memory-chain", memory_limits.chain_rows, ("model",)),
        *(piece for piece in timed(first, *variants) if piece.name not in {own.name for own in raced_first}),
        Piece("memory-xl", large.rows),
        Piece("memory-7b", memory_limits.lora_rows, ("model",), resumes=True),
    ]


def main() -> None:
    show_logs()
    job, result = map(Path, sys.argv[1:])
    run, options = pickle.loads(job.read_bytes())
    write_json(result, [row._asdict() for row in run(options)])


if __name__ == "__main__":
    main()
