"""Two ranks on the CPU, started by torchrun, and the work that both frameworks are given."""

import importlib.metadata
import os

import torch
import torch.distributed as dist

LOCAL, TOP_K, HIDDEN, MAX_TOKENS = 4, 3, 256, 16
PAGES, PAGE = 8, 4096
HOST = "127.0.0.1"


def start(distribution, placeholders):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    assert dist.get_world_size() == 2, "start two ranks"
    assert not torch.cuda.is_available(), "hide the GPUs, with CUDA_VISIBLE_DEVICES="
    torch.manual_seed(dist.get_rank())
    version = importlib.metadata.version(distribution)
    say(f"{distribution} {version}, PyTorch {torch.__version__}; placeholders: {placeholders}")
    return dist.get_rank()


def say(text):
    dist.barrier()
    if dist.get_rank() == 0:
        print(text, flush=True)


def swap(ours):
    """Sends a value to the other rank, and returns that rank's value."""
    both = [None, None]
    dist.all_gather_object(both, ours)
    return both[1 - dist.get_rank()]


def batches():
    """Tokens, weights, ids and the layer's result, in integers that bfloat16 sums exactly."""
    for counts in (MAX_TOKENS, 5), (0, 7), (0, 0):
        count = counts[dist.get_rank()]
        x = torch.randint(-3, 4, (count, HIDDEN)).bfloat16()
        weights = torch.randint(1, 4, (count, TOP_K)).float()
        ids = torch.rand(count, 2 * LOCAL).topk(TOP_K).indices.int()
        yield x, weights, ids, (x * (weights * (ids + 1)).sum(1, keepdim=True)).bfloat16()


def experts(tokens, weights, ids):
    """Expert e multiplies by e + 1."""
    factors = torch.where(ids // LOCAL == dist.get_rank(), weights * (ids + 1), 0)
    return tokens * factors.sum(1, keepdim=True).bfloat16()


def cache():
    return torch.randint(0, 256, (PAGES, PAGE), dtype=torch.uint8)
