"""Times several ways to do one thing, on the ranks of the default `torch.distributed` group."""

import statistics
from collections.abc import Callable, Mapping
from time import perf_counter

import torch
import torch.distributed as dist


def seconds(run: Callable[[], object], calls: int) -> float:
    """Times `calls` runs, and gives the seconds for one on the slowest rank."""
    on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if on_gpu:
        torch.cuda.synchronize()
    dist.barrier()
    start = perf_counter()
    for _ in range(calls):
        run()
    if on_gpu:
        torch.cuda.synchronize()
    slowest = torch.tensor(perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest) / calls


def medians(
    ways: Mapping[str, Callable[[], torch.Tensor]], expected: torch.Tensor, span: float
) -> dict[str, float]:
    """Gives each way's median microseconds for a call, from 7 timings of about `span` seconds.

    The ways take turns. Each must give exactly `expected`, before and after it is timed.
    """

    def check() -> None:
        for name, run in ways.items():
            if not torch.equal(run(), expected):
                raise SystemExit(f"{name} gave rank {dist.get_rank()} a wrong result")

    check()
    calls = {name: max(1, int(span / seconds(run, 3))) for name, run in ways.items()}
    rounds = [{name: seconds(run, calls[name]) for name, run in ways.items()} for _ in range(7)]
    check()
    return {name: 1e6 * statistics.median(each[name] for each in rounds) for name in ways}
