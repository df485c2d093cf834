import weakref

import numpy as np
import pytest

import mori


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


@pytest.mark.parametrize("registered", [False, True])
def test_put_signal_and_get(comm, lib, registered):
    after, before = neighbours(comm)
    shmem = mori.Shmem(comm)
    memory = comm.register(lib.array(np.zeros(64), "uint8")) if registered else comm.allocate(64)
    comm.synchronize()
    comm.host_barrier()
    shmem.put(memory.at(32), lib.array([comm.rank, 9], "bfloat16"), after)
    shmem.put_signal(memory.at(8), lib.array([comm.rank] * 3, "int32"), memory, 5, after, op="add")
    shmem.wait_until(memory.at(0), ">=", 5, rank=before)
    assert lib.host(lib.view(memory, "int32", 3, offset=8)).tolist() == [before] * 3
    assert shmem.test(memory, "==", 5) and not shmem.test(memory, "LT", 5)
    shmem.fence()
    shmem.quiet()
    shmem.barrier()
    got = shmem.get(lib.array([0, 0], "bfloat16"), memory.at(32), after)
    assert lib.host(got).tolist() == [comm.rank, 9]
    assert shmem.get(np.zeros(3, np.int32), memory.at(8), after).tolist() == [comm.rank] * 3
    memory.free()
    with pytest.raises(mori.FailedPreconditionError, match="symmetric memory is closed"):
        shmem.get_value(memory, 0)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_words_keep_their_extremes(comm, lib, dtype):
    after, _ = neighbours(comm)
    shmem, word = mori.Shmem(comm), comm.allocate(16).at(8, dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    shmem.put_value(word, low, after)
    assert shmem.get_value(word, after) == low
    assert shmem.fetch_atomic("swap", word, high, after) == low
    assert shmem.fetch_compare_swap(word, 3, 4, after) == high
    assert shmem.fetch_compare_swap(word, high, 12, after) == high
    out = lib.array([0], dtype)
    shmem.atomic("xor", word, 5, after, out=out)
    assert lib.host(out).tolist() == [12]
    shmem.compare_swap(word, 9, 1, after, out=out)
    shmem.atomic("add", word, 1, after)
    assert (lib.host(out).tolist(), shmem.get_value(word, after)) == ([9], 2)
    for value in low - 1, high + 1:
        with pytest.raises(mori.InvalidArgumentError, match=f"value is {value}, but must be from"):
            shmem.put_value(word, value, after)


def test_arrays_of_peers_and_collectives_in_place(comm, lib):
    after, _ = neighbours(comm)
    memory = comm.allocate(4 * 6)
    own = lib.view(memory, np.float32, (2, 3))
    own += comm.rank + 1
    comm.barrier()
    assert lib.host(lib.view(memory, "float32", rank=after)).tolist() == [after + 1] * 6
    comm.barrier()
    assert lib.host(comm.all_reduce(own)).tolist() == [[6] * 3] * 2


def test_what_kernels_take(comm):
    shmem, memory = mori.Shmem(comm), comm.allocate(64)
    assert len(shmem.context(1)) == 144
    assert memory.at(0).pointer(1) != memory.at(8).pointer(1)
    with pytest.raises(mori.FailedPreconditionError, match="version 99"):
        shmem.context(99)


def test_a_with_statement_frees_a_registration(comm, lib):
    for freed_inside in False, True:
        array = lib.array(np.zeros(64), "uint8")
        watch = weakref.ref(array)
        with comm.register(array) as memory:
            del array
            assert watch() is not None
            if freed_inside:
                memory.free()
        assert watch() is None
