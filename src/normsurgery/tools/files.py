"""What the reports write."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def json_text(content: dict[str, Any], path: str | os.PathLike[str] | None) -> str:
    """The content as JSON, which is also written to `path` if there is one."""
    text = json.dumps(content, indent=1, default=str)
    if path is not None:
        Path(path).write_text(text + "\n")
    return text
