import json
import os
from pathlib import Path

import pytest

os.environ["MIJAX_NO_CACHE"] = "1"  # Commands that tests start must not write to the user's cache.
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"  # Set before JAX is imported; subprocesses inherit it.
os.environ["MPLBACKEND"] = "agg"

SHARED = Path(os.environ.get("MIJAX_SHARED", Path(__file__).resolve().parents[2] / "shared"))


@pytest.fixture(scope="session")
def shared():
    """Locate a data or reference file that is kept outside the repository."""

    def locate(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs {name}; set MIJAX_SHARED to the directory that holds it")
        return SHARED / name

    return locate


@pytest.fixture(scope="session")
def r_values(shared):
    return json.loads(shared("reference/r_package_values.json").read_text())
