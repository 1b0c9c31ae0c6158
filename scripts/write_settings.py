"""Writes the shipped methods' catalogue of settings, and docs/settings.md. With --check, fails if either is stale."""

import json
import subprocess
import sys
from pathlib import Path

from mrc_ds.heads.lookup import head_class
from mrc_ds.settings.flags import describe
from mrc_ds.settings.groups import GROUPS
from mrc_ds.settings.head import SHIPPED_HEADS
from mrc_ds.settings.shipped import CATALOGUE, entry_of
from mrc_ds.training.techniques.lookup import SHIPPED_TECHNIQUES

PAGE = Path(__file__).resolve().parents[1] / "docs/settings.md"
INTRODUCTION = """# Settings

Each is a flag of `mrc-ds train` (`--batch_size 24`), a key of a YAML file or a recipe, and a field of `Settings`.
Defaults come first, then `--config FILE.yaml`, then flags. An unknown name is refused before any work.

- A switch needs no value (`--gradient_checkpointing`) and takes one (`--esp_ssl false`). `none` clears a setting.
- Paths may hold `~`, `${VARIABLE}` and `${VARIABLE:-default}`.
- Only `--batch_size` sets the batch. The per-device size and the number of ranks do not change the training.
- A setting marked ✓ may change when a run resumes.

`scripts/write_settings.py` writes this page from `mrc_ds/settings/`, the heads and the techniques."""


def catalogue() -> str:
    methods = {"heads": map(head_class, SHIPPED_HEADS), "techniques": SHIPPED_TECHNIQUES}
    entries = {
        kind: [entry_of(method.settings_group) for method in own if method.settings_group.declared()]
        for kind, own in methods.items()
    }
    return json.dumps(entries, ensure_ascii=False, indent=1) + "\n"


def page() -> str:
    lines = [INTRODUCTION]
    for group in GROUPS:
        lines.append(f"\n## {group.__doc__}\n\n| setting | default | meaning | may change |\n|---|---|---|---|")
        for item in group.declared().values():
            (default, line), free = describe(item), item.metadata.get("free", False)
            lines.append(f"| `{item.name}` | {default and f'`{default}`'} | {line} | {'✓' * free} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for path, text in ((CATALOGUE, catalogue()), (PAGE, page())):
        if path.read_text(encoding="utf-8") != text:
            if "--check" in sys.argv:
                sys.exit(f"{path} is out of date. Run python scripts/write_settings.py.")
            path.write_text(text, encoding="utf-8")
            sys.exit(
                subprocess.call([sys.executable, *sys.argv])
            )  # the page is made from the catalogue as it was loaded
