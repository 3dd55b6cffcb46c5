import os
import tempfile
from pathlib import Path

import pytest

# Tests talk to loopback only, whatever the developer's shell points at.
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "RAY_"))]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
os.environ["PREFECT_HOME"] = (_prefect_home := tempfile.TemporaryDirectory()).name


@pytest.fixture(scope="session")
def shared():
    """Real data and the peers' verdicts, which are kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("../shared is absent")
    return folder
