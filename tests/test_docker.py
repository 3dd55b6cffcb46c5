"""What can be checked of docker/ without a container engine."""

import json
import re
import shutil
import subprocess
import tomllib

import boto3
import httpx
import pytest
from botocore.exceptions import ClientError
from numba.core.caching import UserProvidedCacheLocator

from tests.compose import DOCKER, NODE, PATH, ROOT, Stack, image_environment, load, make_secrets
from tests.kernels import LEFT_OUT, lend_kernels
from tests.processes import wait_until
from tests.served import ENDED

SERVICES = load("compose.yaml")["services"]
CLUSTER = load("kuberay.yaml")["spec"]
PODS = [
    group["template"]["spec"]["containers"][0] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])
]
SECRET = re.compile("PASSWORD|TOKEN|KEY|AUTH_STRING|CONNECTION_URL")


def pinned(file, pattern):
    return re.search(pattern, (ROOT / file).read_text(), re.MULTILINE)[1]


def test_ports_are_published_on_loopback_only():
    for service in SERVICES.values():
        assert "network_mode" not in service
        for port in service.get("ports", ()):
            assert port.startswith("127.0.0.1:")
            assert "=0.0.0.0" in str(service["command"])  # Docker forwards to the container's outer address


def test_every_secret_is_required_and_made_at_random_once(tmp_path):
    given = [(key, value) for service in SERVICES.values() for key, value in service["environment"].items()]
    required = [re.search(r"\$\{(\w+):\?", value) for key, value in given if SECRET.search(key) and value is not None]
    assert all(required)
    made = make_secrets(tmp_path)
    assert made.keys() == {found[1] for found in required} and len(set(made.values())) == len(made)
    assert make_secrets(tmp_path) == made and (tmp_path / "docker/.env").stat().st_mode & 0o077 == 0
    for pod in PODS:
        assert all("valueFrom" in variable for variable in pod["env"] if SECRET.search(variable["name"]))
    assert CLUSTER["authOptions"]["mode"] == "token"


def test_no_two_containers_share_a_volume():
    sources = [volume.split(":")[0] for service in SERVICES.values() for volume in service.get("volumes", ())]
    assert len(sources) == len(set(sources))
    assert not {"volumes", "ports", "container_name"} & SERVICES["ray-worker"].keys()  # it has replicas


def test_telemetry_is_off():
    image = image_environment()
    assert (image["PREFECT_SERVER_ANALYTICS_ENABLED"], image["RAY_USAGE_STATS_ENABLED"]) == ("false", "0")
    assert SERVICES["vllm"]["environment"]["VLLM_NO_USAGE_STATS"] == "1"
    assert "-master.telemetry=false" in SERVICES["seaweedfs"]["command"]


def test_versions_agree():
    assert SERVICES["vllm"]["image"].endswith(":v" + pinned("Makefile", r"^VLLM_VERSION := (\S+)"))
    assert SERVICES["seaweedfs"]["image"].endswith(":" + pinned(".ci/run", r"seaweedfs=(\S+)"))
    assert CLUSTER["rayVersion"] == pinned("constraints.txt", r"^ray==(\S+)")
    assert pinned("docker/Dockerfile", r"^FROM python:(3\.\d+)\.") == pinned("Makefile", r"--python-version (\S+)")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert {pod["image"].partition(":")[2] for pod in PODS} == {version}


def test_the_build_context_holds_just_what_the_images_copy():
    copies = re.findall(r"^COPY ([^-].*) \S+$", (DOCKER / "Dockerfile").read_text(), re.MULTILINE)
    first, *rules = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert first == "*" and {rule[1:] for rule in rules if rule[0] == "!"} == set(" ".join(copies).split())


def test_pods_hand_kuberays_flags_to_joris_node(tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" python "$@"')
    (tmp_path / "python").chmod(0o755)
    generated = """ray start --head  --block  --resources='{"a": 1}' """
    for pod in PODS:
        command = [shutil.which(pod["command"][0]), *pod["command"][1:], *pod["args"]]
        environment = {"PATH": str(tmp_path), "KUBERAY_GEN_RAY_START_CMD": generated}
        words = subprocess.run(command, env=environment, capture_output=True, text=True).stdout.splitlines()
        assert words == [*NODE.split(), "--head", "--block", '--resources={"a": 1}']


@pytest.mark.slow
def test_the_services_run_the_example_deployment():
    for program in ("initdb", "weed", "curl"):
        if not shutil.which(program, path=PATH):
            pytest.skip(f"{program} is not installed")
    with Stack(WORKER_CPUS="1") as stack:
        kernels = stack.folder / "ray-worker/.cache/numba"
        lend_kernels(lambda folder: kernels / UserProvidedCacheLocator.get_suitable_cache_subpath(f"{folder}/any.py"))
        stack.up()
        prefect, login = stack.published(4200), ("jori", stack.variables["PREFECT_PASSWORD"])
        api = stack.enter_context(httpx.Client(base_url=f"{prefect}/api", auth=login, timeout=60, trust_env=False))
        wait_until(lambda: api.get("/deployments/name/interleaved/example").is_success, pause=0.5)
        deployment = api.get("/deployments/name/interleaved/example").json()
        run = api.post(f"/deployments/{deployment['id']}/create_flow_run", json={}).json()["id"]
        wait_until(lambda: api.get(f"/flow_runs/{run}").json()["state_type"] in ENDED, 300, 0.5)
        state = api.get(f"/flow_runs/{run}").json()["state"]
        assert state["type"] == "COMPLETED", state["message"]

        def store(secret):
            keys = {"aws_access_key_id": stack.variables["S3_ACCESS_KEY"], "aws_secret_access_key": secret}
            return boto3.client("s3", "us-east-1", endpoint_url=stack.published(8333), **keys)

        stack.run_again("bucket")  # as at every `docker compose up`
        place = {"Bucket": "jori", "Key": "output/example/manifest.json"}
        manifest = json.load(store(stack.variables["S3_SECRET_KEY"]).get_object(**place)["Body"])
        assert manifest["tables"]["kept"]["rows"] and manifest["tables"]["rejected"]["rows"]
        assert list(kernels.rglob(f"{LEFT_OUT}*.nbi"))  # so the worker did the measuring
        assert not list(stack.folder.rglob("prefect.db"))  # Prefect falls back to SQLite if the variable is misspelt

        (link,) = api.post("/artifacts/filter", json={"artifacts": {"key": {"any_": ["interleaved-report"]}}}).json()
        report = re.search(r"\((.+)\)", link["data"])[1]
        assert report.startswith(stack.published(4201)) and "<html" in api.get(report).text
        assert "<html" in api.get(f"{prefect}/", follow_redirects=True).text
        assert api.get(f"{prefect}/ui-settings").json()["api_url"] == "/api"

        assert [api.get(url, auth=None).status_code for url in (report, f"/flow_runs/{run}")] == [401, 401]
        with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
            store("wrong").get_object(**place)
        assert api.get(f"{stack.published(8333)}/jori/{place['Key']}", auth=None).status_code == 403

        stack.processes["serve"].terminate()
        assert stack.processes["serve"].wait(30) == 0
