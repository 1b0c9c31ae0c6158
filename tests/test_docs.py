import inspect
import re
import shlex
import subprocess
import sys

import pytest

from mrc_ds import UserError
from mrc_ds.cli.arguments import bind
from mrc_ds.cli.registry import COMMANDS, SETTINGS_OF
from mrc_ds.settings.flags import check_names, names_users_code
from tests.support.files import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WAYS_IN = {
    "mrc-ds ": "",
    "deepspeed mrc_ds/train.py ": "train ",
    r"sbatch .*train\.sh ": "train ",
    r"sbatch .*chain\.sh": "chain ",
}


def test_the_settings_page_and_the_catalogue_are_current():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/write_settings.py", "--check"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def check_command(line):
    """Gives the command's name. Where a file might name a user's code, `bind` leaves the settings to the command."""
    name, *words = shlex.split(line, comments=True)
    command = COMMANDS[name]
    _, flags = bind(command, words, SETTINGS_OF[name])
    if not names_users_code(flags):
        own = {
            *inspect.signature(command).parameters,
            *(flag for group in SETTINGS_OF[name] for flag in group.declared()),
        }
        check_names(flag.rpartition(".")[2] for flag in flags if flag not in own)
    return name


def test_every_command_in_the_docs_has_known_flags_and_every_command_is_shown():
    shown = set()
    for page in PAGES:
        for line in page.read_text().replace("\\\n", " ").splitlines():
            for start, command in WAYS_IN.items():
                if match := re.match(f"    {start}(.*)", line):
                    shown.add(check_command(command + match[1]))
    assert shown == set(COMMANDS)


@pytest.mark.parametrize(
    "line",
    [
        "train --config my.yaml --sead 2",
        "chain README.md --cmrc.sead 2",
        "ask model --sead 2",
        "generate docs --model m --output o --sead 2",
    ],
)
def test_that_check_fails_on_a_misspelt_flag(line):
    with pytest.raises(UserError, match="sead"):
        check_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
