"""The bundled sample, under the names of the public sets and translations that the XLRC chains read."""

import shutil

from tests.support.files import SAMPLE

_NAMES = {
    "train": ("squad/train-v1.1", "drcd/DRCD_training", "cmrc2018/cmrc2018_train"),
    "dev": ("squad/dev-v1.1", "drcd/DRCD_dev", "cmrc2018/cmrc2018_dev"),
}


def lay_out_sample(folder):
    for split, (english, *chinese) in _NAMES.items():
        copies = {f"{english}.json": "en", **{f"{name}.json": "zh" for name in chinese}}
        for ending in (".json", ".labelled.json"):
            copies |= {f"{name}.{language}{ending}": language for name in chinese for language in ("en", "ja")}
        for name, language in copies.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SAMPLE / f"{split}.{language}.json", folder / name)
    return folder
