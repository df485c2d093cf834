// The kernel that runs device ops: one block, with scratch memory for a whole DeviceOpRing. It
// keeps running while more ops come, since a launch takes longer than most device ops do. One
// multiprocessor cannot fill the bus, so a *wide* launch before it can do a run of copies.
#pragma once

#include <cstdint>

#include "mori/kernels/device_op.h"
#include "mori/kernels/images.h"
#include "mori/kernels/scope_ops.h"
#include "mori/kernels/worker.h"

namespace mori {

struct DeviceOpKernel {
  struct Args {
    DeviceOpRing* ring;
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

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    using Lane = typename W::Lane;
    using Scope = BlockScopeOf<W>;
    constexpr uint64_t kTaken = UINT64_MAX;
    if (args.is_wide) return CopyShare(worker, args);
    const uint64_t start = Lane::Now();
    uint64_t done = kTaken;
    if (Scope::Id() == 0 && TryTurn<Lane>(args.turn, done)) done = Max(done, args.begin);
    done = Scope::Share(done);
    MORI_NO_UNROLL
    for (bool first = true; done != kTaken; first = false) {
      uint64_t count = 0;
      if (Scope::Id() == 0 && done < args.end && (first || Lane::Now() - start < args.lifetime))
        count = Min(AwaitOps<Lane>(args, done), args.end - done);
      count = Scope::Share(count);
      if (count == 0) break;
      RunOps(worker, *args.ring, done, count);
      done += count;
      if (Scope::Id() == 0) Lane::StoreRelease(&args.ring->done, done);  // after the device ops
    }
    if (Scope::Id() != 0) return;
    if (done != kTaken) EndTurn<Lane>(*args.ring, args.turn, done);
    Lane::Store(&args.ring->launches_ended, args.launch);
  }

 private:
  template <Worker W>
  static MORI_DEVICE void CopyShare(W& worker, const Args& args) {
    const auto count = static_cast<int64_t>(args.end - args.begin);
    const Range own = Part(count, DivideUp<int64_t>(count, worker.blocks()), worker.block());
    if (own.size() > 0) RunOps(worker, *args.ring, args.begin + own.begin, own.size());
  }

  // Returns how many device ops are posted after the first `done`, or zero if none comes in time.
  template <class Lane>
  static MORI_DEVICE uint64_t AwaitOps(const Args& args, uint64_t done) {
    MORI_NO_UNROLL
    for (const uint64_t since = Lane::Now();;) {
      // The acquire orders the reads of the device ops, and of the bytes that they copy.
      const uint64_t count = Lane::LoadAcquire(&args.ring->posted) - done;
      if (count > 0 || Lane::Now() - since > args.patience) return count;
    }
  }

  template <Worker W>
  static MORI_DEVICE void RunOps(W& worker, const DeviceOpRing& ring, uint64_t first,
                                 uint64_t count) {
    using Lane = typename W::Lane;
    using Scope = BlockScopeOf<W>;
    // Each read of host memory is slow, so the block fetches all the ops at once.
    auto* const ops = reinterpret_cast<DeviceOp*>(worker.scratch());
    worker.BlockForEach(count,
                        [&](uint64_t i) { ops[i] = ring.ops[(first + i) % DeviceOpRing::kDepth]; });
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
