"""Running Python in another process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install(folder, *packages):
    """For a package that must not be importable in other tests, or whose requirements clash with the stack's."""
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *packages)


# First line of a script that must work where normsurgery is not installed.
WITHOUT_NORMSURGERY = "import sys; sys.modules['normsurgery'] = None\n"


def python(*arguments, cwd=None, status=0, minutes=15, **environment):
    """Run Python on the source tree, and return what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=60 * minutes,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
