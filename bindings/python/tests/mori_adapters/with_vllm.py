"""Drives the installed vLLM's adapters for AMD's MORI. docs/hardware.md has the command."""

import os
import sys
import time
from unittest import mock

import absent
import job
import torch
import torch.distributed as dist


def experts_in_parallel(rank):
    from vllm.distributed.device_communicators import all2all
    from vllm.model_executor.layers.fused_moe.prepare_finalize.mori import MoriPrepareAndFinalize

    # A server would have made the groups and the configuration, and have an AMD GPU.
    with (
        mock.patch("vllm.distributed.parallel_state.get_dp_group"),
        mock.patch("vllm.distributed.parallel_state.get_tp_group"),
        mock.patch.object(all2all, "get_current_vllm_config"),
        mock.patch.dict(sys.modules, {"vllm.platforms.rocm": mock.Mock()}),
    ):
        manager = all2all.MoriAll2AllManager(dist.new_group(backend="gloo"), "mori")
        op = manager.get_handle(
            dict(
                rank=rank,
                num_ep_ranks=2,
                input_dtype=torch.bfloat16,
                quant_dtype=torch.bfloat16,
                token_hidden_size=job.HIDDEN,
                scale_dim=0,
                scale_type_size=0,
                max_num_tokens_per_dp_rank=job.MAX_TOKENS,
                num_local_experts=job.LOCAL,
                num_experts_per_token=job.TOP_K,
            )
        )
    adapter = MoriPrepareAndFinalize(op, job.MAX_TOKENS, 2)
    for x, weights, ids, expected in job.batches():
        tokens, _, _, ids, weights = adapter.prepare(
            x, weights, ids, 2 * job.LOCAL, None, False, None
        )
        out = torch.empty_like(x)
        adapter.finalize(out, job.experts(tokens, weights, ids), weights, ids, False, None)
        assert torch.equal(out, expected)
    job.say("OK: MoriAll2AllManager, MoriPrepareAndFinalize")


def kv_cache(rank, backend):
    from vllm.distributed.kv_transfer.kv_connector.v1.moriio.moriio_engine import MoRIIOWrapper

    from mori.io import BackendType, IOEngine, IOEngineConfig

    wrapper = MoRIIOWrapper(IOEngine(f"{backend}:{rank}", IOEngineConfig(job.HOST, 0)))
    wrapper.set_backend_type(BackendType[backend])
    cache, page = job.cache(), job.PAGE
    engine, memory, theirs = job.swap(
        (wrapper.get_agent_metadata(), wrapper.register_local_tensor(cache), cache)
    )
    wrapper.register_remote_engine(engine)
    remote = wrapper.get_unpack_memory_metadata(memory)
    wrapper.sessions.append(session := wrapper.build_session(wrapper.local_memory_metadata, remote))
    wrapper.waiting_for_transfer_complete(
        [
            wrapper.read_remote_data([page, page], [4 * page, 5 * page], [page, 0], session),
            wrapper.write_remote_data([page], [2 * page], [6 * page], session),
            wrapper.write_remote_data_single(page, 3 * page, 7 * page),
        ]
    )
    dist.barrier()
    assert torch.equal(cache[4:], theirs[[1, 0, 2, 3]])
    job.say(f"OK: MoRIIOWrapper, with {backend}")


def encoder_cache(rank):
    from vllm.distributed.ec_transfer.ec_connector.cpu.data.moriio import MoRIIODataTransport

    cache = job.cache()
    transport = MoRIIODataTransport(f"rank{rank}", cache, job.PAGE, job.HOST)
    *about, theirs = job.swap(
        (transport.get_agent_metadata(), transport.get_mem_descriptor(), cache)
    )
    read = transport.post_read([4, 5, 7], transport.add_remote_peer(*about), [0, 1, 3], b"read")
    while (state := transport.check_xfer_state(read)) == "PROC":
        time.sleep(0.001)
    assert state == "DONE" and torch.equal(cache[[4, 5, 7]], theirs[[0, 1, 3]])
    job.say("OK: MoRIIODataTransport")
    transport.deregister()


if __name__ == "__main__":
    os.environ.update(VLLM_USE_LAYERNAME="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP=job.HOST)
    placeholders = absent.fill_in("llguidance", "xgrammar") + absent.fill_in_opaque_types()
    rank = job.start("vllm", placeholders)
    experts_in_parallel(rank)
    kv_cache(rank, "RDMA")
    kv_cache(rank, "XGMI")
    encoder_cache(rank)
    dist.destroy_process_group()
