import os
from pathlib import Path

import pytest

# Tests talk to loopback only, whatever the developer's shell points at.
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "RAY_"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def shared():
    """Real data and the peers' verdicts, which are kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("../shared is absent")
    return folder
