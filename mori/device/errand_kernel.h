// The kernel that is launched for errands: one team, with scratch memory for a whole list. It stays
// while more keep coming, since a launch takes longer than most errands do.
#pragma once

#include <cstdint>

#include "mori/kernels/errand.h"
#include "mori/kernels/images.h"
#include "mori/kernels/scope_ops.h"
#include "mori/kernels/worker.h"

namespace mori {

struct ErrandKernel {
  struct Args {
    ErrandList* list;
    uint64_t* turn;
    uint64_t launch;
    // In the device's ticks: how long it waits for another errand, and how long it stays in all.
    uint64_t patience;
    uint64_t lifetime;
  };
  static constexpr char kName[] = "mori_errands";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    using Lane = typename W::Lane;
    using Scope = TeamScope<W>;
    constexpr uint64_t kTaken = UINT64_MAX;
    const uint64_t start = Lane::Now();
    uint64_t done = kTaken;
    if (Scope::Id() == 0) TryTurn<Lane>(args.turn, done);
    done = Scope::Share(done);
    MORI_NO_UNROLL
    for (bool first = true; done != kTaken; first = false) {
      uint64_t count = 0;
      if (Scope::Id() == 0 && (first || Lane::Now() - start < args.lifetime))
        count = AwaitErrands<Lane>(args, done);
      count = Scope::Share(count);
      if (count == 0) break;
      RunErrands(worker, *args.list, done, count);
      done += count;
      if (Scope::Id() == 0) Lane::StoreRelease(&args.list->done, done);  // after the errands
    }
    if (Scope::Id() != 0) return;
    if (done != kTaken) EndTurn<Lane>(*args.list, args.turn, done);
    Lane::Store(&args.list->launches_ended, args.launch);
  }

 private:
  // Gives how many there are after the first `done`.
  template <class Lane>
  static MORI_DEVICE uint64_t AwaitErrands(const Args& args, uint64_t done) {
    MORI_NO_UNROLL
    for (const uint64_t since = Lane::Now();;) {
      // Orders the errands and their bytes.
      const uint64_t count = Lane::LoadAcquire(&args.list->posted) - done;
      if (count > 0 || Lane::Now() - since > args.patience) return count;
    }
  }

  template <Worker W>
  static MORI_DEVICE void RunErrands(W& worker, const ErrandList& list, uint64_t first,
                                     uint64_t count) {
    using Lane = typename W::Lane;
    using Scope = TeamScope<W>;
    // Each read of host memory is slow, so the team reads them all at once.
    auto* const errands = reinterpret_cast<Errand*>(worker.scratch());
    worker.TeamForEach(
        count, [&](uint64_t i) { errands[i] = list.errands[(first + i) % ErrandList::kDepth]; });
    MORI_NO_UNROLL
    for (const Errand* errand = errands; errand < errands + count; ++errand) {
      if (errand->kind == Errand::Kind::kCopy) {
        scope_internal::Copy<Scope>(errand->to, errand->other, static_cast<int64_t>(errand->value));
      } else if (Scope::Id() == 0) {
        RunOnWord<Lane>(*errand);
      }
      Lane::FlushWrites();
      Scope::Sync();  // orders each errand before the next
    }
  }
};

// Built from errand_kernel.cu.
extern const KernelImages kErrandImages;

}  // namespace mori
