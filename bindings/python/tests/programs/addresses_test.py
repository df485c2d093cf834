"""Meeting points as clusters name them. Each test has two machines of its own, as namespaces."""

import shlex
import subprocess

import pytest

# Machine N has the address 203.0.113.(N + 1), and the file hostsN as its /etc/hosts.
TWO_MACHINES = """
set -e
mount -t tmpfs none /run
ip netns add 0
ip netns add 1
ip link add wire netns 0 type veth peer name wire netns 1
for n in 0 1; do
  ip -n $n link set lo up
  ip -n $n address add 203.0.113.$((n + 1))/24 dev wire
  ip -n $n link set wire up
done
export MORI_WORLD_SIZE=2 MORI_TOKEN=test MORI_SOCKET_IFNAME=wire
on() {
  MORI_RANK=$1 nsenter --net=/run/netns/$1 \\
    unshare -m sh -c "mount --bind hosts$1 /etc/hosts && exec $2"
}
on 0 "$1" & first=$!
on 1 "$1"
wait $first
"""

SUM = """
    import os, time
    import numpy as np
    RANK = mori.job_info().rank
    def check(**options):
        with mori.Communicator.from_env(**options) as comm:
            assert comm.all_reduce(np.array([RANK + 1])) == 3
"""


@pytest.fixture
def on_two_machines(program, run, tmp_path):
    isolated = ["unshare", "--user", "--map-root-user", "--net", "--mount", "sh", "-c"]
    if subprocess.run([*isolated, "ip link add type veth"], capture_output=True).returncode:
        pytest.skip("needs user namespaces and ip")

    def start(source, hosts):
        for machine, line in enumerate(hosts):
            (tmp_path / f"hosts{machine}").write_text(f"127.0.0.1 localhost\n{line}\n")
        run([*isolated, TWO_MACHINES, "sh", shlex.join(program(SUM + source))], cwd=tmp_path)

    return start


def test_a_name_that_is_a_loopback_address_on_its_own_machine(on_two_machines):
    source = """
    os.environ["MORI_ADDRESS"] = "host0:29400"
    listen = "host0" if RANK == 0 else "localhost"
    with mori.Communicator.from_env() as comm, mori.Agent(str(RANK), listen) as agent:
        data = np.full(8, 5 * (RANK == 0), np.uint8)
        region = agent.register(data)
        text = np.frombuffer(region.descriptor().hex().encode().ljust(2048), np.uint8).copy()
        descriptor = bytes.fromhex(comm.broadcast(text, 0).tobytes().decode())
        if RANK == 1:
            agent.read(region, agent.attach(descriptor), 0, 0, 8).wait(timeout=60)
        comm.host_barrier()
        assert data.tolist() == [5] * 8
    """
    on_two_machines(source, ["127.0.1.1 host0", "203.0.113.1 host0"])


def test_a_name_that_does_not_resolve_yet(on_two_machines):
    source = """
    import threading
    os.environ["MORI_ADDRESS"] = "host0:29400"
    def register():
        with open("/etc/hosts", "a") as hosts:
            hosts.write("203.0.113.1 host0\\n")
    if RANK == 1:
        threading.Timer(1, register).start()
    check()
    """
    on_two_machines(source, ["", ""])


def test_a_service_that_forwards_to_rank_0(on_two_machines):
    source = """
    import contextlib, socket, threading
    os.environ["MORI_ADDRESS"] = "203.0.113.2:29400"
    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                sink.sendall(data)
    def forward(service):
        while True:
            client = service.accept()[0]
            try:
                server = socket.create_connection(("203.0.113.1", 29400))
            except OSError:
                client.close()
                continue
            for ends in (client, server), (server, client):
                threading.Thread(target=pump, args=ends, daemon=True).start()
    if RANK == 1:
        service = socket.create_server(("203.0.113.2", 29400))
        threading.Thread(target=forward, args=[service], daemon=True).start()
    time.sleep(RANK == 0)
    check()
    """
    on_two_machines(source, ["", ""])


def test_a_mistyped_name_is_named_on_both_machines(on_two_machines):
    source = """
    os.environ["MORI_ADDRESS"] = "hots0:29400"
    try:
        check(timeout=1)
    except mori.TimeoutError as error:
        assert "'hots0'" in str(error) and "resolve" in str(error), error
    else:
        raise AssertionError("they have met")
    """
    on_two_machines(source, ["", ""])
