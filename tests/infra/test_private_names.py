"""Fails if a release of Ray or Prefect renames, or stops using, a private name that jori relies on."""

import inspect
import subprocess
import sys


def _check_ray():
    import ray
    from ray._private import node, services, state

    from jori.infra import ray_internals

    callers = "".join(map(inspect.getsource, (node, services, ray.init)))
    for use in (
        "utils.set_sigterm_handler(",
        "self.start_api_server(",
        "self.start_monitor(",
        "self.start_log_monitor(",
        "self.start_ray_client_server(",
        "= ConsolePopen(",
        "services.get_node(",
        "ray_constants.ENABLE_RAY_CLUSTER",
        " node_ip_address_from_perspective(",
        '"_temp_dir"',
    ):
        assert use in callers, use
    assert ray_internals.usable_cpus() > 0 and callable(state.state.get_max_resources_from_cluster_config)
    original = services.ConsolePopen
    with (
        ray_internals.keeping_sigterm(),
        ray_internals.without_side_services(),
        ray_internals.supervised_start(1),
        ray_internals.several_nodes_on_loopback(),
    ):
        assert services.ConsolePopen is not original
    assert services.ConsolePopen is original


def _check_prefect():
    from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient

    from jori.infra.prefect_server import _outlast_restarts

    _outlast_restarts()
    for client in (PrefectHttpxAsyncClient, PrefectHttpxSyncClient):
        assert "if self._has_connected:" in inspect.getsource(client.send) and client()._has_connected


def test_ray_and_prefect_still_have_them():
    """In a process of its own, since both libraries read the environment when they are first imported."""
    done = subprocess.run([sys.executable, "-P", __file__], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    _check_ray()
    _check_prefect()
