"""Prints docs/settings.md from the settings themselves: python scripts/settings_page.py > docs/settings.md"""

from mrc_ds.settings.flags import describe
from mrc_ds.settings.groups import GROUPS

print("""# Settings

Each is a flag of `mrc-ds train` (`--batch_size 24`), a key of a YAML file or a recipe, and a field of `Settings`.
Defaults come first, then `--config FILE.yaml`, then flags. An unknown name is refused before any work.

- A switch needs no value (`--gradient_checkpointing`) and takes one (`--esp_ssl false`). `none` clears a setting.
- Paths may hold `~`, `${VARIABLE}` and `${VARIABLE:-default}`.
- Only `--batch_size` sets the batch. The per-device size and the number of ranks do not change the training.
- A setting marked ✓ may change when a run resumes.

`scripts/settings_page.py` writes this page from `mrc_ds/settings/` and the heads.""")
for group in GROUPS:
    print(f"\n## {group.__doc__}\n\n| setting | default | meaning | may change |\n|---|---|---|---|")
    for item in group.declared().values():
        default, line = describe(item)
        print(f"| `{item.name}` | {default and f'`{default}`'} | {line} | {'✓' * item.metadata.get('free', False)} |")
