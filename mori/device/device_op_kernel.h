// The kernel that runs device ops: one block, with a Scratch. It
// keeps running while more ops come, since a launch takes longer than most device ops do. One
// multiprocessor cannot fill the bus, so a *wide* launch before it can do a run of copies.
#pragma once

#include <cstdint>

#include "mori/device/device_op_preview.h"
#include "mori/kernels/device_op.h"
#include "mori/kernels/images.h"
#include "mori/kernels/scope_ops.h"
#include "mori/kernels/worker.h"

namespace mori {

struct DeviceOpKernel {
  struct Args {
    DeviceOpRing* ring;
    const DeviceOpPreview* preview;
    uint64_t* turn;
    uint64_t launch;  // this launch's number, for DeviceOpRing::launches_ended
    // How long the kernel waits for another device op, in the device's ticks.
    uint64_t patience;
    // How long the kernel runs in all, in the device's ticks.
    uint64_t lifetime;
    // The launch runs no device op from this one on.
    uint64_t end = UINT64_MAX;
    // A wide launch does the copies from `begin` on, in any order, and nothing else. The launch
    // after it has those before `begin` to count as done.
    uint64_t begin = 0;
    bool is_wide = false;
  };
  static constexpr char kName[] = "mori_device_ops";

  struct Scratch {
    DeviceOpPreview preview;
    uint64_t now;
    DeviceOp ops[DeviceOpRing::kDepth];
  };

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    using Lane = typename W::Lane;
    using Scope = BlockScopeOf<W>;
    constexpr uint64_t kTaken = UINT64_MAX;
    if (args.is_wide) return CopyShare(worker, args);
    uint64_t done = kTaken;
    if (Scope::Id() == 0 && TryTurn<Lane>(args.turn, done)) done = Max(done, args.begin);
    done = Scope::Share(done);
    if (done != kTaken) done = Serve(worker, args, done);
    if (Scope::Id() != 0) return;
    if (done != kTaken) EndTurn<Lane>(*args.ring, args.turn, done);
    Lane::Store(&args.ring->launches_ended, args.launch);
  }

 private:
  template <Worker W>
  static MORI_DEVICE Scratch& ScratchOf(W& worker) {
    return *reinterpret_cast<Scratch*>(worker.scratch());
  }

  template <Worker W>
  static MORI_DEVICE void CopyShare(W& worker, const Args& args) {
    const auto count = static_cast<int64_t>(args.end - args.begin);
    const Range own = Part(count, DivideUp<int64_t>(count, worker.blocks()), worker.block());
    Fetch(worker, *args.ring, args.begin + own.begin, own.size());
    RunOps(worker, own.size());
  }

  // Runs device ops as they come, and returns how many are done in all.
  template <Worker W>
  static MORI_DEVICE uint64_t Serve(W& worker, const Args& args, uint64_t done) {
    using Lane = typename W::Lane;
    using Scope = BlockScopeOf<W>;
    Scratch& scratch = ScratchOf(worker);
    const uint64_t start = Scope::Share(Lane::Now());
    uint64_t since = start;
    MORI_NO_UNROLL
    for (bool has_run = false; done < args.end;) {
      Scope::Sync();  // all have read the last preview
      // The acquire orders the reads of the device ops, and of the bytes that they copy.
      worker.BlockForEach(DeviceOpPreview::kWords, [&](int i) {
        scratch.preview.words[i] = Lane::LoadAcquire(&args.preview->words[i]);
        if (i == 0) scratch.now = Lane::Now();
      });
      const uint64_t now = scratch.now;
      if (has_run) since = now;
      const uint64_t count = Max(done, Min(scratch.preview.posted(), args.end)) - done;
      has_run = count > 0;
      if (has_run) {
        scratch.preview.Has(done, count)
            ? worker.BlockForEach(count,
                                  [&](int i) { scratch.ops[i] = scratch.preview.Get(done + i); })
            : Fetch(worker, *args.ring, done, count);
        RunOps(worker, count);
        done += count;
        if (Scope::Id() == 0) Lane::StoreRelease(&args.ring->done, done);  // after the device ops
      }
      if (has_run ? now - start > args.lifetime : now - since > args.patience) break;
    }
    return done;
  }

  // Each read of host memory is slow, so the block fetches all the ops at once.
  template <Worker W>
  static MORI_DEVICE void Fetch(W& worker, const DeviceOpRing& ring, uint64_t first,
                                uint64_t count) {
    worker.BlockForEach(count, [&](uint64_t i) {
      ScratchOf(worker).ops[i] = ring.ops[(first + i) % DeviceOpRing::kDepth];
    });
  }

  template <Worker W>
  static MORI_DEVICE void RunOps(W& worker, uint64_t count) {
    using Lane = typename W::Lane;
    using Scope = BlockScopeOf<W>;
    const DeviceOp* const ops = ScratchOf(worker).ops;
    MORI_NO_UNROLL
    for (const DeviceOp* op = ops; op < ops + count; ++op) {
      if (op->kind == DeviceOp::Kind::kCopy) {
        scope_internal::Copy<Scope>(op->to, op->other, static_cast<int64_t>(op->value));
      } else if (op->kind == DeviceOp::Kind::kStore && op->expected != 0) {
        if (Scope::Id() == 0) Lane::Store(static_cast<uint64_t*>(op->to), op->value);
      } else if (Scope::Id() == 0) {
        RunOnWord<Lane>(*op);
      }
      Lane::FlushWrites();
      Scope::Sync();  // orders each device op before the next
    }
  }
};

// Built from device_op_kernel.cu.
extern const KernelImages kDeviceOpImages;

}  // namespace mori
