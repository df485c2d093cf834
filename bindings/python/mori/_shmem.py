"""SHMEM from the host."""

from mori import _constants as c
from mori import _core
from mori._arguments import instance, integer, keyword
from mori._arrays import A, Array
from mori._closing import Closing
from mori._communicator import Communicator
from mori._errors import InvalidArgumentError
from mori._symmetric import WORDS, Place, SymmetricMemory

_SIGNALS = {"set": c.MORI_SIGNAL_SET, "add": c.MORI_SIGNAL_ADD}
_ATOMICS = {
    "add": c.MORI_ATOMIC_ADD,
    "and": c.MORI_ATOMIC_AND,
    "or": c.MORI_ATOMIC_OR,
    "xor": c.MORI_ATOMIC_XOR,
    "swap": c.MORI_ATOMIC_SWAP,
}
_COMPARE_SWAP = 0  # native/shmem.cc takes this in place of a MORI_ATOMIC_ value
_COMPARISONS = {
    "==": c.MORI_COMPARE_EQ,
    "!=": c.MORI_COMPARE_NE,
    ">": c.MORI_COMPARE_GT,
    ">=": c.MORI_COMPARE_GE,
    "<": c.MORI_COMPARE_LT,
    "<=": c.MORI_COMPARE_LE,
}
_COMPARISONS |= {
    "eq": c.MORI_COMPARE_EQ,
    "ne": c.MORI_COMPARE_NE,
    "gt": c.MORI_COMPARE_GT,
    "ge": c.MORI_COMPARE_GE,
    "lt": c.MORI_COMPARE_LT,
    "le": c.MORI_COMPARE_LE,
}
_RANGES = {
    WORDS["int32"]: (-(2**31), 2**32),
    WORDS["uint32"]: (0, 2**32),
    WORDS["int64"]: (-(2**63), 2**64),
    WORDS["uint64"]: (0, 2**64),
}

Where = Place | SymmetricMemory


def _place(name: str, where: Where) -> Place:
    return where.at(0) if isinstance(where, SymmetricMemory) else instance(name, where, Place)


def _bits(name: str, value: int, word: Place) -> int:
    low, span = _RANGES[word._word]
    return integer(name, value, low, low + span - 1) % 2**64


def _value(bits: int, word: Place) -> int:
    low, span = _RANGES[word._word]
    return (bits - low) % span + low


class Shmem(Closing):
    """One-sided puts, gets and atomics on symmetric memory. Making a `Shmem` is collective.

    A place is `memory.at(offset)`, or the memory itself for its start. Calls go on the current
    stream, and are complete at their peer before that stream's next work starts. A call that
    returns a value, or has an array on the host, first waits for the stream, and is complete when
    it returns.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = instance("comm", comm, Communicator)
        self._device = comm._device
        self._handle = _core.Shmem(comm._handle)

    def _peer(self, peer: int, name: str = "peer") -> int:
        return integer(name, peer, 0, self._comm.size - 1)

    def put(self, to: Where, x: Array, peer: int) -> None:
        """Copies `x` to a place on `peer`."""
        at, peer = _place("to", to), self._peer(peer)
        self._handle.put(at, x, peer, self._device.stream())
        at._memory._mark_written(peer)

    def get(self, out: A, source: Where, peer: int) -> A:
        """Fills `out` from a place on `peer`, and returns `out`."""
        self._handle.get(out, _place("source", source), self._peer(peer), self._device.stream())
        return out

    def put_signal(
        self, to: Where, x: Array, signal: Where, value: int, peer: int, *, op: str = "set"
    ) -> None:
        """Copies `x` to a place on `peer`, and then updates the 64-bit word `signal` there.

        `op` is "set" to store `value` in the word, or "add" to add it.
        """
        word = _place("signal", signal)
        if _RANGES[word._word][1] != 2**64:
            raise InvalidArgumentError("signal is a word of 32 bits, but must have 64")
        at, peer = _place("to", to), self._peer(peer)
        self._handle.put_signal(
            at,
            x,
            word,
            _bits("value", value, word),
            keyword("op", op, _SIGNALS),
            peer,
            self._device.stream(),
        )
        at._memory._mark_written(peer)
        word._memory._mark_written(peer)

    def put_value(self, word: Where, value: int, peer: int) -> None:
        """Writes `value` to a word on `peer`, in one indivisible store."""
        at, peer = _place("word", word), self._peer(peer)
        self._handle.put_value(at, _bits("value", value, at), peer, self._device.stream())
        at._memory._mark_written(peer)

    def get_value(self, word: Where, peer: int) -> int:
        """Returns the value of a word on `peer`, from one indivisible load."""
        at = _place("word", word)
        return _value(self._handle.get_value(at, self._peer(peer), self._device.stream()), at)

    def atomic(
        self, op: str, word: Where, value: int, peer: int, *, out: Array | None = None
    ) -> None:
        """Atomically applies "add", "and", "or", "xor" or "swap" to a word on `peer`.

        `out`, an array of one element on the device, gets the word's old value.
        """
        self._atomic(keyword("op", op, _ATOMICS), word, 0, value, peer, out, False)

    def fetch_atomic(self, op: str, word: Where, value: int, peer: int) -> int:
        """Atomically applies `op` to a word on `peer`, and returns the word's old value.

        `op` is "add", "and", "or", "xor" or "swap".
        """
        return self._atomic(keyword("op", op, _ATOMICS), word, 0, value, peer, None, True)

    def compare_swap(
        self, word: Where, expected: int, value: int, peer: int, *, out: Array | None = None
    ) -> None:
        """Atomically stores `value` in a word on `peer`, if the word holds `expected`.

        `out`, an array of one element on the device, gets the word's old value.
        """
        self._atomic(_COMPARE_SWAP, word, expected, value, peer, out, False)

    def fetch_compare_swap(self, word: Where, expected: int, value: int, peer: int) -> int:
        """Atomically stores `value` in a word on `peer` if it holds `expected`. Returns the old
        value.
        """
        return self._atomic(_COMPARE_SWAP, word, expected, value, peer, None, True)

    def _atomic(
        self, op: int, word: Where, expected: int, value: int, peer: int, out: object, fetch: bool
    ) -> int:
        at = _place("word", word)
        operands = _bits("expected", expected, at), _bits("value", value, at)
        peer = self._peer(peer)
        old = self._handle.atomic(op, at, *operands, peer, out, fetch, self._device.stream())
        at._memory._mark_written(peer)
        return _value(old, at)

    def wait_until(self, word: Where, compare: str, value: int, *, rank: int | None = None) -> None:
        """Holds the stream until the comparison of this rank's word with `value` is true.

        `compare` is "==", "!=", ">", ">=", "<" or "<=". A timeout blames `rank`.
        """
        at = _place("word", word)
        self._handle.wait_until(
            at,
            keyword("compare", compare, _COMPARISONS),
            _bits("value", value, at),
            c.MORI_ANY_RANK if rank is None else self._peer(rank, "rank"),
            self._device.stream(),
        )

    def test(self, word: Where, compare: str, value: int) -> bool:
        """Compares this rank's word with `value` once, by an operator such as ">="."""
        at = _place("word", word)
        code = keyword("compare", compare, _COMPARISONS)
        return self._handle.test(at, code, _bits("value", value, at), self._device.stream())

    def fence(self) -> None:
        """At each peer, the puts and atomics of your earlier kernels arrive before later ones."""
        self._handle.fence(self._device.stream())

    def quiet(self) -> None:
        """Completes the puts and atomics of your earlier kernels."""
        self._handle.quiet(self._device.stream())

    def barrier(self) -> None:
        """Collective. Does a `quiet()`, and holds the stream until every rank has done its own."""
        self._handle.barrier(self._device.stream())

    def context(self, layout_version: int) -> bytes:
        """Returns a `mori::ShmemContext` for a kernel built with that MORI_LAYOUT_VERSION."""
        return self._handle.context(integer("layout_version", layout_version))

    def close(self) -> None:
        """Releases the handle. Graph replays and kernels with its context must have ended."""
        self._handle.close()
