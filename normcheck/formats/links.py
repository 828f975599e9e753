"""The guard against links that lead out of a model's folder.

A model from a stranger's archive or branch may come with links. `submit` would upload what they lead to.
"""

import os
import re
from pathlib import Path


def stays_with(naming: Path, folder: Path, named: Path) -> bool:
    """Whether a file that another names lies in their folder, or in the store that both are links into."""
    # Unlike Path.resolve, this does not raise for a loop of links.
    real, store = Path(os.path.realpath(named)), os.path.dirname(os.path.realpath(naming))  # noqa: PTH120
    # The Hugging Face cache keeps all of a model's files in one folder; git-annex and DVC give each its own.
    store = re.sub(r"(/\.git/annex/objects|/\.dvc/cache)/.*", r"\1", store)
    return real.is_relative_to(os.path.realpath(folder)) or real.is_relative_to(store)
