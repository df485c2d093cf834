// Atomics on a peer's 64-bit words, which return the word's old value. The masked and the
// multi-field one, which NICs lack, are loops of compare-swaps.
#pragma once

#include "mori/verbs/device_context.h"

namespace mori {

// An RdmaAtomics is for one thread at a time. Each call waits for the peer. The calls are atomic
// with each other and with all atomics through the peer's NIC, but not with its CPU's or GPU's.
class RdmaAtomics {
 public:
  using Word = RdmaPlace<RdmaRemoteRegion>;

  // A call that has lost to other writers for `timeout` fails, and has changed nothing.
  static absl::StatusOr<RdmaAtomics> Create(const RdmaDeviceContext& context, RdmaEndpoint endpoint,
                                            absl::Duration timeout = absl::Seconds(120));

  absl::StatusOr<uint64_t> FetchAdd(Word word, uint64_t addend);
  absl::StatusOr<uint64_t> CompareSwap(Word word, uint64_t expected, uint64_t desired);

  // If the bits of `compare_mask` are as in `expected`, those of `swap_mask` become as in
  // `desired`.
  absl::StatusOr<uint64_t> MaskedCompareSwap(Word word, uint64_t expected, uint64_t compare_mask,
                                             uint64_t desired, uint64_t swap_mask);

  // Adds field by field. `top_bits` has the highest bit of each field, out of which nothing
  // carries.
  absl::StatusOr<uint64_t> MultiFieldFetchAdd(Word word, uint64_t addend, uint64_t top_bits);

 private:
  RdmaAtomics(RdmaEndpoint endpoint, absl::Duration timeout)
      : endpoint_(std::move(endpoint)), timeout_(timeout) {}

  // Replaces the word by change(its value), and returns the old value. The first try expects
  // `guess`.
  absl::StatusOr<uint64_t> Update(Word word, uint64_t guess,
                                  absl::FunctionRef<uint64_t(uint64_t)> change);

  RdmaEndpoint endpoint_;
  absl::Duration timeout_;
  std::shared_ptr<uint64_t> result_;
  RdmaMemoryRegion region_;
};

}  // namespace mori
