"""Times a MoE layer's dispatch and combine beside the same with `all_to_all_single` on Gloo.

    torchrun --standalone --nproc-per-node 2 gloo_moe.py

Each way starts from tokens, ids and weights, brings a row for each top-k slot, grouped by local
expert, and ends with the weighted sums. The experts return their rows as they are. The default
shape is that of granite-3.1-1b-a400m.
"""

import argparse
import json

import timing
import torch
import torch.distributed as dist
from torch import Tensor

import mori
import mori.torch


def with_gloo(x: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    ranks = dist.get_world_size()
    order = ids.flatten().argsort(stable=True)
    sources = order // ids.shape[1]
    sent = torch.bincount(ids.flatten(), minlength=experts)
    taken = torch.empty_like(sent)
    dist.all_to_all_single(taken, sent)
    to_each, from_each = (counts.view(ranks, -1).sum(1).tolist() for counts in (sent, taken))

    outgoing = x.index_select(0, sources)
    arrived = x.new_empty(sum(from_each), x.shape[1])
    dist.all_to_all_single(arrived, outgoing, from_each, to_each)
    # Rows arrive grouped by source rank.
    labels = torch.arange(experts // ranks).repeat(ranks).repeat_interleave(taken)
    by_expert = labels.argsort(stable=True)
    rows = arrived.index_select(0, by_expert)

    # The way back reuses both buffers, since fresh memory is slow to touch.
    torch.index_select(rows, 0, by_expert.argsort(), out=arrived)
    dist.all_to_all_single(outgoing, arrived, to_each, from_each)
    # This weights and sums in one pass, where the more common index_add_() needs two.
    places = order.argsort().view_as(ids)
    return torch.nn.functional.embedding_bag(
        places, outgoing, mode="sum", per_sample_weights=weights.to(x.dtype)
    )


def measure(comm: mori.Communicator, args: argparse.Namespace, tokens: int) -> dict[str, float]:
    torch.manual_seed(comm.rank)
    # Small integers, whose sums are exact in any order.
    x = torch.randint(-3, 4, (tokens, args.hidden), dtype=getattr(torch, args.dtype))
    ids = torch.rand(tokens, args.experts).topk(args.top_k).indices
    weights = torch.randint(1, 3, ids.shape, dtype=torch.float32)
    with mori.MoE(
        comm,
        num_experts=args.experts,
        top_k=args.top_k,
        hidden=args.hidden,
        max_tokens=tokens,
        dtype=args.dtype,
        layout="expert",
    ) as moe:
        layer = mori.torch.ExpertParallel(moe, lambda got: got.tokens, trim=True)

        def with_views() -> Tensor:
            got = moe.dispatch(x, ids, weights)
            return moe.combine(got.tokens, got.route)

        ways = {
            "gloo_us": lambda: with_gloo(x, ids, weights, args.experts),
            "layer_us": lambda: layer(x, ids, weights),
            "moe_us": with_views,
        }
        return timing.medians(ways, (x * weights.sum(1, keepdim=True)).to(x.dtype), args.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times dispatch and combine beside Gloo.")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 128, 4096])
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--seconds", type=float, default=0.1, help="of each timing")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    if args.experts % (ranks := dist.get_world_size()):
        parser.error(f"--experts is {args.experts}, but must be a multiple of the {ranks} ranks")
    with mori.Communicator.from_torch() as comm, torch.inference_mode():
        for tokens in args.tokens:
            line = {"ranks": ranks, "tokens": tokens, "dtype": args.dtype}
            line |= measure(comm, args, tokens)
            if comm.rank == 0:
                print(json.dumps(line), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
