"""Drives the installed SGLang's adapters for AMD's MORI. docs/hardware.md has the command."""

import os
from types import SimpleNamespace
from unittest import mock

import absent
import job
import torch
import torch.distributed as dist


def experts_in_parallel(rank):
    from sglang.srt.layers.moe.token_dispatcher import moriep
    from sglang.srt.layers.moe.utils import DeepEPMode

    group = mock.Mock(cpu_group=dist.new_group(backend="gloo"))
    # A server would have made the groups and the batch, and have an AMD GPU and AITER.
    with (
        mock.patch.multiple(
            moriep,
            create=True,
            get_parallel=lambda: SimpleNamespace(moe_ep_size=2, moe_ep_rank=rank),
            get_hip_quant=mock.Mock(),
            QuantType=mock.Mock(),
            _should_record_expert_distribution=lambda: False,
        ),
        mock.patch("sglang.srt.layers.dp_attention.get_dp_global_num_tokens"),
        mock.patch.multiple(
            torch.cuda,
            current_device=lambda: 0,
            get_device_properties=lambda _: SimpleNamespace(multi_processor_count=304),
        ),
    ):
        for mode in DeepEPMode.NORMAL, DeepEPMode.LOW_LATENCY:
            dispatcher = moriep.MoriEPDispatcher(
                group,
                job.TOP_K,
                num_experts=2 * job.LOCAL,
                num_local_experts=job.LOCAL,
                hidden_size=job.HIDDEN,
                params_dtype=torch.bfloat16,
                deepep_mode=mode,
            )
            for x, weights, ids, expected in job.batches():
                got = dispatcher.dispatch(x, SimpleNamespace(topk_weights=weights, topk_ids=ids))
                rows = job.experts(got.hidden_states, got.topk_weights, got.topk_ids)
                out = dispatcher.combine((rows, got.origin_topk_ids, got.origin_topk_weights))
                assert torch.equal(out, expected)
            job.say(f"OK: MoriEPDispatcher, in mode {mode.value}")


def kv_cache(rank):
    from sglang.srt.disaggregation.mori.buffers import BufferKind, MoriBufferKey, copy_ranges
    from sglang.srt.disaggregation.mori.transport import MoriTransport
    from sglang.srt.disaggregation.transport.base import Copy, Status

    transport = MoriTransport.create(
        engine_key=f"rank{rank}", host=job.HOST, ib_device="", init_timeout_s=60
    )
    layers = {MoriBufferKey(BufferKind.KV, layer): job.cache() for layer in range(3)}
    for key, cache in layers.items():
        transport.register(key, cache.data_ptr(), cache.nbytes, -1)
    engine, blobs, theirs = job.swap(
        (transport.engine_desc_blob, transport.mem_desc_blobs(list(layers)), list(layers.values()))
    )
    remote = transport.import_registration(
        engine_desc=engine, descs=dict(zip(layers, blobs, strict=True))
    )
    ranges = copy_ranges([(0, 6 * job.PAGE, 2 * job.PAGE), (3 * job.PAGE, 4 * job.PAGE, job.PAGE)])
    handles = transport.write_all(remote, [Copy(key, key, ranges) for key in layers])
    assert transport.wait_all(handles, timeout_ms=60_000).status is Status.DONE
    dist.barrier()
    for cache, source in zip(layers.values(), theirs, strict=True):
        assert torch.equal(cache[[6, 7, 4]], source[[0, 1, 3]])
    key = next(iter(layers))
    beyond = transport.write(remote, key, key, copy_ranges([(0, job.PAGES * job.PAGE, 1)]))
    transport.wait([beyond])
    assert transport.status(beyond).status is Status.FAILED
    job.say("OK: MoriTransport")
    transport.close()


if __name__ == "__main__":
    os.environ.update(
        SGLANG_MORI_EP_V2="0", SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK=str(job.MAX_TOKENS)
    )
    heavy = "compressed_tensors", "einops", "gguf", "torchvision", "triton", "tvm_ffi"
    rank = job.start("sglang", absent.fill_in(*heavy))
    kv_cache(rank)
    experts_in_parallel(rank)
    dist.destroy_process_group()
