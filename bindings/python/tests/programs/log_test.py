"""The log's callback: what it gets, and that it can hold up nothing."""

import logging

import numpy as np
import pytest

import mori

# A bad value of NCCL's gives a warning, which job_info() logs while it holds the GIL.
WARN = """
    import os, threading, time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    def warn(text):
        os.environ["NCCL_IB_TC"] = text
        mori.job_info()
    def typed(record):
        return record.message.split("'")[1]
"""


def test_a_logger_gets_the_communicator_and_a_plans_choices_once(caplog):
    caplog.set_level(logging.INFO, "mori")
    mori.set_log_callback(logging.getLogger("mori"))
    try:
        with mori.Communicator.from_id(mori.unique_id(), 0, 1, device="cpu") as comm:
            moe = mori.MoE(comm, num_experts=2, top_k=1, hidden=4, max_tokens=1, dtype="float32")
            for _ in range(3):
                got = moe.dispatch(np.ones((1, 4), np.float32), np.zeros((1, 1), np.int32))
                moe.combine(got.tokens, got.route)
    finally:
        mori.set_log_callback(None)
    starts = ["made a communicator of size 1", "made a MoE plan", "dispatch takes", "combine takes"]
    for record, start in zip(caplog.records, starts, strict=True):
        assert record.levelno == logging.INFO
        assert record.getMessage().startswith(f"rank 0 cpu: {start}")
        assert (record.mori.level, record.mori.rank, record.mori.device) == ("info", 0, "cpu")
        assert abs(record.mori.time - record.created) < 60


def test_bad_arguments_are_named():
    with pytest.raises(mori.InvalidArgumentError, match="level is 'loud', but takes: off, warn"):
        mori.set_log_callback(print, "loud")
    with pytest.raises(mori.InvalidArgumentError, match="callback is a str"):
        mori.set_log_callback("mori")


def test_a_stuck_callback_holds_up_no_call_and_learns_what_it_lost(program, run):
    source = """
    entered, go_on, got = threading.Event(), threading.Event(), []
    def callback(record):
        entered.set()
        go_on.wait()
        got.append(record.message)
    mori.set_log_callback(callback)
    warn("first")
    entered.wait()
    for i in range(1100):
        warn(f"x{i}")
    go_on.set()
    mori.set_log_callback(None)
    print(len(got), got[-1])
    warn("last")
    """
    result = run(program(WARN + source))
    assert result.stdout == "1026 the log has lost 76 lines, since its callback was too slow\n"
    assert result.stderr.count("\n") == 1 and "NCCL_IB_TC is 'last'" in result.stderr


def test_a_callback_may_raise_and_call_mori_and_gets_the_last_lines(program, run):
    source = """
    def callback(record):
        print(typed(record))
        if typed(record) == "a":
            mori.set_log_callback(callback)
            raise ValueError("meant")
    mori.set_log_callback(callback)
    warn("a")
    warn("b%s\\n\\x1bc")
    """
    result = run(program(WARN + source))
    assert result.stdout == "a\nb%s\\n\\x1b\\x63\n"
    assert result.stderr.endswith("ValueError: meant\n")


def test_a_program_ends_although_its_callback_never_does(program, run):
    source = """
    entered = threading.Event()
    mori.set_log_callback(lambda record: (entered.set(), time.sleep(1000)))
    warn("a")
    entered.wait()
    """
    assert run(program(WARN + source)).stderr == ""


def test_a_child_forked_during_the_callback_starts_afresh(program, run):
    source = """
    import multiprocessing
    entered, go_on = threading.Event(), threading.Event()
    mori.set_log_callback(lambda record: (entered.set(), go_on.wait(), print(typed(record))))
    warn("parent")
    entered.wait()
    def child():
        warn("plain")
        mori.set_log_callback(lambda record: (time.sleep(0.1), print(typed(record), flush=True)))
        warn("child")
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    go_on.set()
    """
    result = run(program(WARN + source))
    assert result.stdout == "child\nparent\n"
    assert result.stderr.count("\n") == 1 and "'plain'" in result.stderr
