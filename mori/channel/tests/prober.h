// Launches a kernel of sync_kernels.h on one rank, and reads its log.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "mori/channel/tests/sync_kernels.h"
#include "mori/device/kernel_source.h"
#include "tests/support/ranks.h"

namespace mori::testing {

using Words = std::vector<uint32_t>;

template <class K>
class Prober {
 public:
  static constexpr int kMaxBlocks = 3;

  // Collective. Each rank gets `bytes` of symmetric memory, and a log of `log_words` zeros.
  Prober(Rank& rank, int64_t bytes, int64_t log_words)
      : rank_(rank),
        kernel_(rank.device().Load(SourceOf<K>(kSyncImages)).value()),
        launcher_(rank.device().NewLauncher(kMaxBlocks).value()),
        memory_(rank.comm().Allocate(bytes).value()),
        log_(reinterpret_cast<uint32_t*>(rank.Upload(Bytes(4 * log_words)))),
        log_words_(log_words) {}
  ~Prober() { rank_.Finish().IgnoreError(); }

  Region region() const { return memory_.region(); }
  uint32_t* log() const { return log_; }

  absl::Status Launch(int blocks, const typename K::Args& args) const {
    return launcher_->Launch(kernel_, {blocks, 1024}, &args, rank_.stream());
  }

  // Holds this rank's stream up before some calls, and each rank's before different ones.
  absl::Status SometimesDelay(int call) const {
    if (call % 7 != 2 * rank_.rank()) return absl::OkStatus();
    return rank_.SlowCopy(nullptr, nullptr, 0, absl::Microseconds(300));
  }

  Words ReadLog() const {
    Words words(log_words_);
    std::memcpy(words.data(), rank_.Read(log_, 4 * log_words_).data(), 4 * log_words_);
    return words;
  }

 private:
  Rank& rank_;
  Kernel kernel_;
  std::unique_ptr<Launcher> launcher_;
  SymmetricMemory memory_;
  uint32_t* log_;
  int64_t log_words_;
};

}  // namespace mori::testing
