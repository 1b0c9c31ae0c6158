"""Python imports this as it starts, if the folder is on PYTHONPATH. Helpers such as ninja's are spared the card."""

import os
import re
import sys

if "MRC_TEST_CARD" in os.environ and re.search(r"deepspeed|mrc[-_]ds|tests\.support", " ".join(sys.orig_argv[1:5])):
    from tests.support.card import runtime

    runtime.install()
