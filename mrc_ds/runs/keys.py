"""The keys under which runs log to W&B, and which the dashboard's panels read."""

STEP = "step"  # ours: W&B's own counter cannot go back when a run resumes
CHAIN_STEP = "chain_step"  # counts on from the stages before
PREDICTIONS = "predictions"


def train(name: str) -> str:
    """For a field of `log.jsonl`."""
    return f"train/{name}"


def evaluation(name: str, set_name: str | None = None) -> str:
    """For `exact_match` or `f1`, of the main validation set or a named one."""
    return f"eval/{name}" if set_name is None else f"eval_{set_name}/{name}"
