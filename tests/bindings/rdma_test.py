"""mori.rdma between the guest's cabled devices. It uses unittest, which starts faster there."""

import os
import re
import select
import signal
import socket
import sys
import threading
import unittest
import weakref
from pathlib import Path
from unittest import mock

import numpy as np

import mori
from mori import rdma
from mori.rdma import Completion, Request

PATIENCE = 30


class Side:
    def __init__(self, name: str | None, words: list[int]) -> None:
        self.context = rdma.Context(name)
        self.queue = rdma.Queue(self.context)
        self.endpoint = rdma.Endpoint(self.queue, timeout=PATIENCE)
        self.words = np.array(words, np.int64)
        self.region = self.context.register(self.words)

    def take(self, count: int) -> list[Completion]:
        taken: list[Completion] = []
        while len(taken) < count:
            more = self.queue.poll(PATIENCE)
            assert more
            taken += more
        return taken

    def done(self, id: int, op: str, nbytes: int = 8, immediate: int | None = None) -> Completion:
        return Completion(id, op, self.endpoint.number, nbytes, immediate, None)


class RdmaTest(unittest.TestCase):
    def setUp(self) -> None:
        self.a, self.b = Side(None, [1, 2, 3, 0, 0, 0]), Side("rxe1", [0, 0, 0, 0, 40, 50])
        self.a.endpoint.connect(self.b.endpoint.handle())
        self.b.endpoint.connect(self.a.endpoint.handle())
        self.remote = rdma.RemoteRegion(self.b.region.descriptor())

    def test_ports(self) -> None:
        ports = rdma.ports()
        self.assertEqual([port.device for port in ports], ["rxe0", "rxe1", "rxe2", "rxe3"])
        self.assertEqual((ports[0].number, ports[0].mtu, ports[0].ethernet), (1, 4096, True))

    def test_every_operation_moves_its_bytes(self) -> None:
        a, b, remote = self.a, self.b, self.remote
        self.assertEqual((remote.nbytes, b.region.nbytes), (48, 48))
        b.endpoint.post([Request("receive", b.region, id=1), Request("receive", id=2)])
        words = (a.region, remote)
        a.endpoint.post(
            [
                Request("send", a.region, nbytes=8, signaled=False),
                Request("write", *words, nbytes=8, local_offset=8, remote_offset=8, id=3),
                Request(
                    "write-with-immediate",
                    *words,
                    nbytes=8,
                    local_offset=16,
                    remote_offset=16,
                    immediate=77,
                ),
                Request("read", *words, nbytes=8, local_offset=24, remote_offset=32),
                Request(
                    "fetch-add", *words, local_offset=32, remote_offset=32, operand=-2, fenced=True
                ),
                Request(
                    "compare-swap",
                    *words,
                    local_offset=40,
                    remote_offset=40,
                    expected=50,
                    operand=51,
                ),
            ]
        )
        others = ["write-with-immediate", "read", "fetch-add", "compare-swap"]
        self.assertEqual(a.take(5), [a.done(3, "write")] + [a.done(0, op) for op in others])
        self.assertEqual(b.take(2), [b.done(1, "receive"), b.done(2, "receive", 0, 77)])
        a.endpoint.execute(Request("write", b"\1\11", remote, local_offset=1, remote_offset=24))
        self.assertEqual(a.words.tolist(), [1, 2, 3, 40, 40, 50])
        self.assertEqual(b.words.tolist(), [1, 2, 3, 9, 38, 51])
        self.assertEqual(a.queue.poll(), [])

    def test_a_request_keeps_its_region_until_it_has_completed(self) -> None:
        array = np.zeros(6, np.int64)
        alive = weakref.ref(array)
        self.b.endpoint.post(Request("receive", self.b.context.register(array), id=7))
        del array
        self.a.endpoint.execute(Request("send", self.a.region))
        self.assertIsNotNone(alive())
        self.assertEqual(self.b.take(1), [self.b.done(7, "receive", 48)])
        self.assertIsNone(alive())

    def test_a_region_keeps_its_array_and_is_then_closed_to_peers(self) -> None:
        array = np.zeros(6, np.int64)
        region, alive = self.b.context.register(array), weakref.ref(array)
        del array
        write = Request("write", self.a.region, rdma.RemoteRegion(region.descriptor()), id=7)
        self.a.endpoint.execute(write)
        self.assertEqual(np.asarray(alive()).tolist(), [1, 2, 3, 0, 0, 0])
        region.close()
        self.assertIsNone(alive())

        self.a.endpoint.post(write)
        [failed] = self.a.take(1)
        self.assertEqual((failed.id, type(failed.error)), (7, mori.PermissionDeniedError))
        self.assertIn("deregistered", str(failed.error))
        self.assertRaises(mori.PermissionDeniedError, self.a.endpoint.check)

    def test_refusals_leave_the_endpoint_usable(self) -> None:
        a = self.a
        good = Request("write", a.region, self.remote)
        with self.assertRaisesRegex(mori.InvalidArgumentError, "request 1: .* leave the remote"):
            a.endpoint.post([good, Request("write", a.region, self.remote, remote_offset=1)])
        with self.assertRaisesRegex(mori.InvalidArgumentError, "inline"):
            a.endpoint.execute(Request("send", bytes(a.endpoint.inline_bytes + 1)))
        with self.assertRaisesRegex(mori.InvalidArgumentError, "no such GID"):
            rdma.Endpoint(a.queue, gid_index=99)
        with self.assertRaisesRegex(mori.InvalidArgumentError, "timeout is -1"):
            a.queue.poll(-1)
        with self.assertRaisesRegex(mori.InvalidArgumentError, "strides"):
            a.context.register(a.words[::2])
        constant = np.frombuffer(b"constant", np.uint8)
        with self.assertRaisesRegex(mori.InvalidArgumentError, "read-only"):
            a.context.register(constant)
        with a.context.register(constant, "read-only") as region:
            write = Request("write", region, self.remote, remote_offset=8)
            a.endpoint.execute(write)
        with self.assertRaisesRegex(mori.FailedPreconditionError, "the region is closed"):
            a.endpoint.post(write)
        self.assertEqual(self.b.words[:2].tobytes(), bytes(8) + b"constant")

    def test_an_armed_queue_wakes_an_event_loop(self) -> None:
        self.b.endpoint.post(Request("receive", self.b.region))
        fd = self.b.queue.arm()
        self.assertEqual(select.select([fd], [], [], 0)[0], [])
        self.a.endpoint.execute(Request("send", b"abc"))
        self.assertEqual(select.select([fd], [], [], PATIENCE)[0], [fd])
        self.assertEqual(self.b.queue.poll(), [self.b.done(0, "receive", 3)])

    def test_another_thread_runs_during_a_wait(self) -> None:
        self.a.endpoint.post(Request("receive"))
        threading.Timer(0.2, self.a.endpoint.abort).start()
        self.assertIsInstance(self.a.take(1)[0].error, mori.AbortedError)

    def test_ctrl_c_ends_a_poll_but_fails_a_waiting_request(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with self.assertRaises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            self.a.queue.poll(3600)
        self.a.endpoint.check()
        with self.assertRaises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            self.a.endpoint.execute(Request("send"))
        self.assertRaisesRegex(mori.AbortedError, "interrupted", self.a.endpoint.check)

    def test_a_traffic_class_of_zero_overrides_the_sites(self) -> None:
        def class_on_the_wire(**options: int) -> int:
            ours, theirs = rdma.Endpoint(self.a.queue, **options), rdma.Endpoint(self.b.queue)
            ours.connect(theirs.handle())
            theirs.connect(ours.handle())
            with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
                tap.settimeout(PATIENCE)
                tap.bind(("veth1", 0x0800))  # IPv4 packets that come from rxe0
                ours.execute(Request("write", self.a.region, self.remote, nbytes=8))
                return tap.recv(20)[1] & 0xFC

        with mock.patch.dict(os.environ, NCCL_IB_TC="104"):
            self.assertEqual(class_on_the_wire(), 104)
            self.assertEqual(class_on_the_wire(traffic_class=32), 32)
            self.assertEqual(class_on_the_wire(traffic_class=0), 0)

    def test_the_manuals_sample(self) -> None:
        page = Path("docs/python.md").read_text()
        [sample] = re.findall(r"^## RDMA\n.*?^```python\n(.*?)^```", page, re.S | re.M)
        names: dict[str, object] = {"mori": mori, "np": np}
        exec(sample, names)
        self.assertIsInstance(names["nic"], rdma.Context)


if __name__ == "__main__":
    result = unittest.main(exit=False).result
    sys.exit(not result.wasSuccessful() or bool(result.skipped))
