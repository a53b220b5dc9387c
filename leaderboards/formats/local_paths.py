"""Pages and plots are made to be shared, so they name files without the folders that hold them."""

import re

# A folder's name may hold spaces, but no flag and no punctuation that would end a path in a sentence or a command.
_WORD = r"""[^\s/'",;=()]+"""
_FOLDERS = re.compile(rf"""(?<=[\s='"(\[])~?/(?:{_WORD}(?: (?!-){_WORD})*/)+""")


def without_folders(text: str) -> str:
    """`file=/home/me/list.txt` becomes `file=list.txt`. A text that is all path stays: it is a class like /m/01g317."""
    return _FOLDERS.sub("", text)
