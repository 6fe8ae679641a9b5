import socket

import jax
import pytest
from jaxlib import _jax

from jaxdet import InputError
from jaxdet.cli.options.distributed import join_distributed_run


@pytest.fixture(autouse=True)
def runtime_arguments(monkeypatch):
    """Replaces JAX's distributed runtime, and returns the keyword arguments that it is initialized with."""
    arguments = {}
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_args, **kwargs: arguments.update(kwargs))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", arguments.update)
    return arguments


@pytest.mark.parametrize(("host", "expected_hostname"), [("localhost", "127.0.0.1"), ("127.0.0.2", "127.0.0.2")])
def test_join_distributed_run_binds_to_named_address(runtime_arguments, host, expected_hostname):
    with join_distributed_run(False, f"{host}:9876", "1/2"):
        _jax.make_gloo_tcp_collectives()
    assert runtime_arguments == {"coordinator_bind_address": f"{host}:9876", "hostname": expected_hostname}


def test_join_distributed_run_rejects_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = "{}:{}".format(*server.getsockname())
        with (
            pytest.raises(InputError, match=f"cannot listen on {address}"),
            join_distributed_run(False, address, "0/2"),
        ):
            pass
