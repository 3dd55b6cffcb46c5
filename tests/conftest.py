import gc
import logging
import os
import shutil
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.seaweed import KEY, seaweedfs
from tests.small_models import DETECTOR, EMBEDDER, LM, SIGLIP, VLM, is_cached

# Started in the background, this process ignores Ctrl-C, and so would the runs that the tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests talk to loopback only, whatever the developer's shell points at.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "PREFECT_", "RAY_"))]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
# Several test processes share the cores, and the idle threads of torch and OpenBLAS spin.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GOMP_SPINCOUNT="10000")
gc.set_threshold(50_000)  # by default, the collector keeps walking the millions of objects that the imports make
os.environ["PREFECT_HOME"] = (_prefect_home := tempfile.TemporaryDirectory()).name
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"  # noqa: E501
_HEAVY_FIXTURES = {
    "chromium",
    "seaweed_endpoint",
    "small_detector",
    "small_embedder",
    "small_lm",
    "small_siglip",
    "small_vlm",
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Files with marked tests take longest, and then the trainer's. The quick ones go last and even out the workers."""
    for item in items:
        if _HEAVY_FIXTURES.intersection(item.fixturenames):
            item.add_marker("integration")
    long_files = {item.path for item in items if item.get_closest_marker("integration")}
    items.sort(key=lambda item: (item.path not in long_files, item.path.parent.name != "training"))


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Loading a local model would give torch every core, for the rest of the process."""
    with pytest.MonkeyPatch.context() as patch:
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
            patch.setattr(torch, "set_num_threads", lambda _: None)
        yield


@pytest.fixture(scope="session")
def shared():
    """Real data and the peers' verdicts, which are kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("../shared is absent")
    return folder


# Not for the whole session: Playwright keeps an event loop running in this thread, where `asyncio.run` then fails.
@pytest.fixture(scope="module")
def chromium():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS.split())
        yield browser
        browser.close()


def cached_model(name):
    if not is_cached(name):
        pytest.skip(f"{name} is not in the cache; `make test-models` downloads it")
    return name


@pytest.fixture(scope="session")
def small_vlm():
    return cached_model(VLM)


@pytest.fixture(scope="session")
def small_lm():
    return cached_model(LM)


@pytest.fixture(scope="session")
def small_detector():
    return cached_model(DETECTOR)


@pytest.fixture(scope="session")
def small_embedder():
    return cached_model(EMBEDDER)


@pytest.fixture(scope="session")
def small_siglip():
    return cached_model(SIGLIP)


def use_s3(monkeypatch, endpoint):
    """Point this process and its children at a server, and make an empty bucket there."""
    from jori.infra.storage import s3

    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": KEY}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3._new_client.cache_clear()
    name = f"b{uuid.uuid4().hex}"
    s3._new_client().create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def moto_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(moto_endpoint, monkeypatch):
    return use_s3(monkeypatch, moto_endpoint)


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    """An empty folder in each kind of store."""
    return str(tmp_path / "store") if request.param == "local" else request.getfixturevalue("bucket") + "/store"


@pytest.fixture(scope="session")
def seaweed_endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    with seaweedfs(tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield endpoint


@pytest.fixture
def real_bucket(seaweed_endpoint, monkeypatch):
    return use_s3(monkeypatch, seaweed_endpoint)
