"""Whether someone else's checkpoint was trained to give no answer. Its configuration does not say."""

import logging
import re
from pathlib import Path

import yaml
from huggingface_hub.repocard import metadata_load

log = logging.getLogger(__name__)

# The public sets with unanswerable questions, as cards and names spell them: squad_v2, SQuAD2.0, fquad2, cuad-qa.
# The 2 must be a version, so squad-2epochs, squad-2023 and squad-2e-5 are not SQuAD 2.0.
_SECOND_VERSION = r"[sf]quad(?![-_]2[-_]ep)[-_ .]?v?2([._]0)?(?![a-z0-9]|\.\d)"
_WITH_UNANSWERABLE = re.compile(f"{_SECOND_VERSION}|(?<![a-z])(cuad|subjqa|quac|cjrc)(?![a-z])", re.IGNORECASE)
_SQUAD_1 = re.compile(r"(.*/)?squad([-_ ]?v?1(\.1)?)?", re.IGNORECASE)


def trained_to_abstain(name: str, folder: Path) -> bool:
    """The card's `datasets` decides if it lists a set that we know, and otherwise the model's name on the Hub does.

    A folder's name says nothing, as anyone may change it.
    """
    datasets = _datasets(folder / "README.md")
    if found := next(filter(_WITH_UNANSWERABLE.search, datasets), None):
        log.info("%s may give no answer, as its card lists %s, which has unanswerable questions.", name, found)
        return True
    if any(map(_SQUAD_1.fullmatch, datasets)):
        return False
    named = None if Path(name).is_dir() else _WITH_UNANSWERABLE.search(name.rpartition("/")[2])
    if named:
        log.info("%s may give no answer, as its name has %s, which has unanswerable questions.", name, named[0])
    else:
        log.info(
            "No card says that %s learnt to give no answer. If it did, pass --null_score_diff_threshold 0.",
            name,
        )
    return bool(named)


def _datasets(card: Path) -> list[str]:
    try:
        listed = (metadata_load(card) or {}).get("datasets") or []
    except (OSError, ValueError, RecursionError, yaml.YAMLError):  # a model needs no card, so a broken one is none
        return []
    return [item for item in (listed if isinstance(listed, list) else [listed]) if isinstance(item, str)]
