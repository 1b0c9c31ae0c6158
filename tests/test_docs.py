import re
import shlex
import subprocess
import sys

import pytest

from mrc_ds.cli.arguments import bind
from mrc_ds.cli.registry import COMMANDS, SETTINGS_OF
from tests.support.files import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WAYS_IN = {
    "mrc-ds ": "",
    "deepspeed mrc_ds/train.py ": "train ",
    r"sbatch .*train\.sh ": "train ",
    r"sbatch .*chain\.sh": "chain ",
}


def test_the_settings_page_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/settings_page.py"], text=True)
    assert (ROOT / "docs/settings.md").read_text() == written


def test_every_command_in_the_docs_has_known_flags_and_every_command_is_shown():
    shown = set()
    for page in PAGES:
        for line in page.read_text().replace("\\\n", " ").splitlines():
            for start, command in WAYS_IN.items():
                if match := re.match(f"    {start}(.*)", line):
                    name, *words = shlex.split(command + match[1], comments=True)
                    bind(COMMANDS[name], words, SETTINGS_OF[name])
                    shown.add(name)
    assert shown == set(COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
