"""The one place where the library writes a file that something reads later."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]
# An object as it is stored has nothing in it but lists, strings, numbers and the like.
Json = dict[str, Any]


def write_atomically(path: FilePath, content: str | bytes) -> None:
    """Rename a draft into place, so that no reader finds half a file, even if this process is killed."""
    target, data = Path(path), content.encode() if isinstance(content, str) else content
    if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
        target.write_bytes(data)
        return
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    draft.write_bytes(data)
    draft.replace(target)
