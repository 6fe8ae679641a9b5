"""The options of multi-process training, and the initialization of JAX's distributed runtime."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdet.cli.output.console import print_error, stderr
from jaxdet.errors import InputError, TrainingError

if TYPE_CHECKING:
    from socket import AddressFamily

DistributedOption = Annotated[
    bool, typer.Option("--distributed", help="Run as one of several processes started by Slurm or a TPU pod.")
]
CoordinatorOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Without a launcher: the only address that process 0 listens on."),
]
ProcessOption = Annotated[
    str | None, typer.Option(metavar="I/N", help="Without a launcher: this is process I of N, counted from 0.")
]


@contextmanager
def join_distributed_run(distributed: bool, coordinator: str | None, process: str | None) -> Iterator[None]:
    """Calls `jax.distributed.initialize` if any option is given. An error in the block then exits immediately."""
    if not (distributed or coordinator or process):
        yield
        return
    import jax

    process_index, process_count = _parse_process_option(process) if process else (None, None)
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator)
    if coordinator:
        _parse_address(coordinator)
    if bind_address and process_index == 0:
        _check_can_listen(bind_address)
    stderr.print("Waiting for the other processes")
    try:
        jax.distributed.initialize(coordinator, process_count, process_index, coordinator_bind_address=bind_address)
    except ValueError as error:
        raise InputError(f"detected no launcher such as Slurm; give --coordinator and --process ({error})") from error
    if coordinator:
        _bind_cpu_collectives(coordinator)
    if jax.default_backend() == "cpu":
        # On jax 0.12, the step deadlocks if one process loads it from the cache while another compiles it.
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
    except (InputError, OSError, TrainingError) as error:
        print_error(error)
        # A normal exit waits minutes for the other processes, which may have died or be waiting for this one.
        os._exit(1)


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator takes HOST:PORT, such as node1:9876, not {address}")
    return host.strip("[]"), int(port)


def _check_can_listen(address: str) -> None:
    """Raises `InputError` if `address` is not local, where JAX would crash, or if its port is in use."""
    import socket

    host, port = _parse_address(address)
    try:
        family, socket_address = _resolve_address(host, port)
        socket.create_server(socket_address, family=family).close()
    except OSError as error:
        raise InputError(
            f"process 0 cannot listen on {address} ({error.strerror}); "
            "give --coordinator an address of its host and an unused port"
        ) from error


def _resolve_address(host: str, port: int) -> tuple[AddressFamily, tuple[str, int]]:
    """Returns the address family and the numeric address of `host`, preferring IPv4."""
    import socket

    family, _, _, _, socket_address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return family, (str(socket_address[0]), port)


def _bind_cpu_collectives(coordinator: str) -> None:
    """Makes Gloo listen on the local address that reaches `coordinator`. Call this before JAX creates its backends.

    By default, Gloo listens on the address of the host name, even on an external one in a run on loopback. JAX has
    no option for it.
    """
    import ipaddress
    import socket

    from jaxlib import _jax

    family, (host, port) = _resolve_address(*_parse_address(coordinator))
    if ipaddress.ip_address(host).is_unspecified:  # "0.0.0.0" names no interface.
        return
    if not ipaddress.ip_address(host).is_loopback:
        with socket.socket(family, socket.SOCK_DGRAM) as udp_socket:
            udp_socket.connect((host, port))  # This selects a route and sends nothing.
            host = udp_socket.getsockname()[0]
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=host)


def _parse_process_option(process: str) -> tuple[int, int]:
    index, _, count = process.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise InputError(f"--process takes I/N with I from 0 to N - 1, such as 0/2, not {process}")
    return int(index), int(count)
