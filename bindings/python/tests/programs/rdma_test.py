"""What mori.rdma does on any machine. tests/bindings has its traffic."""

import weakref

import pytest

import mori
from mori import rdma
from mori._rdma_pending import PendingRequests


def test_there_is_a_port_or_a_reason():
    try:
        first = rdma.ports()[0]
    except mori.FailedPreconditionError as error:
        assert str(error).startswith("RDMA is unavailable: ")
        with pytest.raises(mori.FailedPreconditionError, match="RDMA is unavailable: "):
            rdma.Context()
    else:
        rdma.Context(first.device).close()


def test_a_region_is_kept_until_its_request_or_a_later_signaled_send_has_completed():
    class Region:
        def __init__(self, name):
            alive[name] = self

    alive, pending = weakref.WeakValueDictionary(), PendingRequests()
    pending.add([(True, 0, Region("receive")), (False, None, Region("quiet"))])
    pending.add([(False, None, Region("quiet too")), (False, 0, Region("first"))])
    pending.withdraw(pending.add([(False, 0, Region("refused"))]))
    pending.add([(False, 0, Region("second")), (False, 5, Region("overtakes"))])
    pending.add([(False, None, Region("last"))])
    assert len(alive) == 7
    pending.complete(False, 0)
    assert set(alive) == {"receive", "second", "overtakes", "last"}
    pending.complete(False, 5)
    pending.complete(True, 0)
    assert set(alive) == {"second", "last"}
    pending.clear()
    assert not alive


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rdma.ports("abacus"), "abacus"),
        (lambda: rdma.Context(0), "name is a int"),
        (lambda: rdma.Queue(None), "must be a mori.rdma.Context"),
        (lambda: rdma.Endpoint("mlx5_0"), "must be a mori.rdma.Queue"),
        (lambda: rdma.RemoteRegion(b"nonsense"), "region descriptor"),
        (lambda: rdma.RemoteRegion("text"), "must be bytes"),
        (lambda: rdma.Request("put"), "takes: send, receive"),
        (lambda: rdma.Request("send", [1]), "must be a mori.rdma.Region"),
        (lambda: rdma.Request("write", b"ab", b"descriptor"), "must be a mori.rdma.RemoteRegion"),
        (lambda: rdma.Request("send", b"ab", local_offset=3), "local_offset is 3"),
        (lambda: rdma.Request("send", b"ab", local_offset=1, nbytes=2), "nbytes is 2"),
        (lambda: rdma.Request("send", immediate=2**32), "immediate"),
        (lambda: rdma.Request("send", id=-1), "id is -1"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(mori.InvalidArgumentError, match=message):
        call()
