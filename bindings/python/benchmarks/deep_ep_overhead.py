"""Times a low-latency round trip of `deep_ep` beside the same calls of `mori.MoE`.

    torchrun --standalone --nproc-per-node 2 deep_ep_overhead.py --device cuda

FP8 goes out, and bfloat16 comes back from the caller's memory, as in vLLM and SGLang: in whole
calls, and with hooks. A GPU replays a graph of 20 round trips, and needs MPS if ranks share it. The
CPU makes the calls, so there the times include Python's.
"""

import argparse
import json
from collections.abc import Callable

import timing
import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
import mori

STEPS = 20


def graph_of(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(STEPS):
            result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def measure(
    comm: mori.Communicator, args: argparse.Namespace, tokens: int, hooks: bool
) -> dict[str, float]:
    torch.manual_seed(comm.rank)
    with torch.device(comm.torch_device):
        # These values are exact in FP8.
        x = torch.randint(-2, 3, (tokens, args.hidden), dtype=torch.bfloat16)
        ids = torch.rand(tokens, args.experts).topk(args.top_k).indices
        weights = torch.randint(1, 3, ids.shape, dtype=torch.float32)
    buffer = deep_ep.Buffer(dist.group.WORLD, low_latency_mode=True)
    moe = mori.MoE(
        comm,
        num_experts=args.experts,
        top_k=args.top_k,
        hidden=args.hidden,
        max_tokens=tokens,
        dtype="float8_e4m3fn",
        scale_bytes=4 * (args.hidden // 128),
        layout="expert",
        expert_capacity=comm.size * tokens,
        split=hooks,
        slots=2,  # as deep_ep has: where ranks share a GPU, more slots get fewer blocks each
    )

    # The experts' output is made once, from the rows that deep_ep brings.
    (codes, scales), counts, handle, _, _ = buffer.low_latency_dispatch(
        x, ids, tokens, args.experts
    )
    made = torch.empty_like(codes, dtype=torch.bfloat16)
    for expert, count in enumerate(counts.tolist()):
        factors = scales[expert, :count].repeat_interleave(128, 1)
        made[expert, :count] = codes[expert, :count].float() * factors
    buffer.low_latency_combine(made, ids, weights, handle)

    def native() -> Tensor:
        if not hooks:
            got = moe.dispatch(x, ids, quantize="float8_e4m3fn", column_scales=True)
            return moe.combine(made, got.route, weights=weights)
        moe.dispatch_send(x, ids, quantize="float8_e4m3fn", column_scales=True)
        moe.combine_send(made, moe.dispatch_receive().route, weights=weights)
        sums: Tensor = moe.combine_receive()
        return sums

    def layered() -> Tensor:
        _, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, tokens, args.experts, return_recv_hook=hooks
        )
        if hook:
            hook()
        sums, _, hook = buffer.low_latency_combine(
            made, ids, weights, handle, return_recv_hook=hooks
        )
        if hook:
            hook()
        return sums

    ways: dict[str, Callable[[], Tensor]] = {"native_us": native, "deep_ep_us": layered}
    if x.is_cuda:
        ways = {name: graph_of(step) for name, step in ways.items()}
    times = timing.medians(ways, (x * weights.sum(1, keepdim=True)).bfloat16(), args.seconds)
    buffer.destroy()
    moe.close()
    ratio = times["deep_ep_us"] / times["native_us"]
    return {name: us / (STEPS if x.is_cuda else 1) for name, us in times.items()} | {"ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description="Times deep_ep beside mori's own calls.")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda", "hip"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each timing")
    args = parser.parse_args()
    if args.hidden % 128:
        parser.error(f"--hidden is {args.hidden}, but must be a multiple of 128")
    if args.device != "cpu":
        torch.cuda.set_device(mori.job_info().local_rank % mori.device_count(args.device))
    dist.init_process_group("gloo")
    with mori.Communicator.from_torch(device=args.device) as comm:
        for tokens in args.tokens:
            for hooks in False, True:
                line = {"device": comm.device, "ranks": comm.size, "tokens": tokens, "hooks": hooks}
                line |= measure(comm, args, tokens, hooks)
                if comm.rank == 0:
                    print(json.dumps(line), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
