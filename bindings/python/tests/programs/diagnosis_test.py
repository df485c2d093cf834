"""Counters, and traces of whole programs."""

import json
import os
import time
from collections import defaultdict

import numpy as np
import pytest

import mori

NAME = 'a "name",\n]\\ 森'


def events_of(path):
    """Gives a trace's start time, and its events by the names of their tracks."""
    events = json.loads(path.read_text(encoding="utf-8"))
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] != "M":
            tracks[names[event["pid"]]].append(event)
    return events[0]["args"]["unix_seconds"], tracks


def test_processes_share_a_trace_in_which_a_late_rank_shows(program, run, place, tmp_path):
    command = program(f"""
        import time, torch
        with mori.Communicator.from_env(device=DEVICE) as comm:
            data = torch.ones(100, device={place!r})
            comm.all_reduce(data)
            comm.synchronize()
            comm.host_barrier()
            time.sleep(0.5 * comm.rank)
            comm.all_reduce(data)
            comm.synchronize()
            counted = comm.counters(1 - comm.rank)
            assert (counted.operations, counted.bytes, counted.network_bytes) == (2, 800, 0)
            assert comm.rank == 1 or counted.wait_ns > 1e8
            comm.host_barrier()
            if comm.rank == 1:
                comm.abort()
            try:
                comm.host_barrier()
            except mori.AbortedError:
                pass
    """)
    path, start = tmp_path / "a trace.json", time.time()
    launcher = ["mori", "run", "-n", "2", "--"]
    run(launcher + command, env=os.environ | {"MORI_TRACE": str(path)})
    origin, tracks = events_of(path)
    assert [name[:11] for name in sorted(tracks)] == ["rank 0 of 2", "rank 1 of 2"]
    last = []
    for name in sorted(tracks):
        calls = [e for e in tracks[name] if e["name"] == "all_reduce"]
        assert [e["args"]["detail"] for e in calls] == ["100 float32, sum, one-shot"] * 2
        phases = [e for e in tracks[name] if e["ph"] == "X" and "args" not in e]
        assert sum(e["dur"] for e in phases) == pytest.approx(sum(e["dur"] for e in calls))
        assert start < origin + calls[0]["ts"] / 1e6 < time.time()
        notes = [e["args"]["detail"] for e in tracks[name] if e["name"] == "failure"]
        assert notes == ["rank 1 aborted the communicator"]
        last.append(calls[1])
    # Rank 0 was in the call when rank 1 began it.
    assert last[0]["ts"] + 1e5 < last[1]["ts"] < last[0]["ts"] + last[0]["dur"] + 1e3


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_an_agent_counts_and_traces_its_transfers(link, tmp_path, monkeypatch):
    monkeypatch.setenv("MORI_TRACE", str(tmp_path / "trace.json"))
    with mori.Agent(NAME, link=link) as ours, mori.Agent(b"\xff", link=link) as theirs:
        local, target = ours.register(np.zeros(64, np.uint8)), theirs.allocate(64)
        remote = ours.attach(target.descriptor())
        ours.write(local, remote, 0, 0, 40).wait(timeout=60)
        ours.read(local, remote, 0, 0, 2).wait(timeout=60)
        counted = ours.counters(b"\xff")
        assert counted == mori.Counters(2, 42, 42 if link == "tcp" else 0, 0, counted.wait_ns)
        assert counted.wait_ns > 0
        assert theirs.counters(NAME) == mori.Counters(0, 0, 0, 0, 0)
        with pytest.raises(mori.PeerLostError, match="'nobody': it is not connected"):
            ours.counters("nobody")
    _, tracks = events_of(tmp_path / "trace.json")
    assert [(e["name"], e["args"]["detail"]) for e in tracks["agent " + NAME] if "args" in e] == [
        ("write", r"40 bytes, peer \xff"),
        ("read", r"2 bytes, peer \xff"),
    ]


def test_a_file_that_is_no_trace_is_refused_and_kept(tmp_path, monkeypatch):
    path = tmp_path / "notes.txt"
    path.write_text("my notes")
    monkeypatch.setenv("MORI_TRACE", str(path))
    for make in [mori.Communicator.from_env, lambda: mori.Agent("a")]:
        with pytest.raises(mori.InvalidArgumentError, match=r"MORI_TRACE is '.*notes\.txt'"):
            make()
    assert path.read_text() == "my notes"
