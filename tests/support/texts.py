"""Awkward pieces of text, from which tests put passages together."""

PIECES = [
    *"北京是首都，。！？",
    " ",
    "  ",
    "\n",
    "word",
    "Longer",
    "3.14",
    ", ",
    ". ",
    "😀",
    "𠮷",
    "e\u0301",
    "\u200b",
    "㍿",
    "[SEP]",
    "</s>",
    '"',
    "）",
]
