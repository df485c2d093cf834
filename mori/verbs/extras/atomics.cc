#include "mori/verbs/atomics.h"

#include "mori/base/deadline.h"
#include "mori/base/status.h"
#include "mori/verbs/internal/registration.h"

namespace mori {

absl::StatusOr<RdmaAtomics> RdmaAtomics::Create(const RdmaDeviceContext& context,
                                                RdmaEndpoint endpoint, absl::Duration timeout) {
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  RdmaAtomics atomics(std::move(endpoint), timeout);
  MORI_ASSIGN_OR_RETURN(const std::shared_ptr<char> page, verbs::AllocatePages(sizeof(uint64_t)));
  atomics.result_ = std::reinterpret_pointer_cast<uint64_t>(page);
  MORI_ASSIGN_OR_RETURN(atomics.region_,
                        context.RegisterRdmaMemoryRegion(atomics.result_.get(), sizeof(uint64_t),
                                                         {.access = RdmaAccess::kLocal}));
  return atomics;
}

absl::StatusOr<uint64_t> RdmaAtomics::FetchAdd(Word word, uint64_t addend) {
  MORI_RETURN_IF_ERROR(endpoint_.Execute(
      {.op = RdmaOp::kFetchAdd, .local = region_.At(0), .remote = word, .operand = addend}));
  return *result_;
}

absl::StatusOr<uint64_t> RdmaAtomics::CompareSwap(Word word, uint64_t expected, uint64_t desired) {
  MORI_RETURN_IF_ERROR(endpoint_.Execute({.op = RdmaOp::kCompareSwap,
                                          .local = region_.At(0),
                                          .remote = word,
                                          .operand = desired,
                                          .expected = expected}));
  return *result_;
}

absl::StatusOr<uint64_t> RdmaAtomics::MaskedCompareSwap(Word word, uint64_t expected,
                                                        uint64_t compare_mask, uint64_t desired,
                                                        uint64_t swap_mask) {
  return Update(word, expected, [&](uint64_t value) {
    const bool matches = ((value ^ expected) & compare_mask) == 0;
    return matches ? (value & ~swap_mask) | (desired & swap_mask) : value;
  });
}

absl::StatusOr<uint64_t> RdmaAtomics::MultiFieldFetchAdd(Word word, uint64_t addend,
                                                         uint64_t top_bits) {
  // Without their top bits, the fields' sums have room for their carries.
  return Update(word, *result_, [&](uint64_t value) {
    return ((value & ~top_bits) + (addend & ~top_bits)) ^ ((value ^ addend) & top_bits);
  });
}

absl::StatusOr<uint64_t> RdmaAtomics::Update(Word word, uint64_t guess,
                                             absl::FunctionRef<uint64_t(uint64_t)> change) {
  for (const Deadline deadline(timeout_); !deadline.passed();) {
    MORI_ASSIGN_OR_RETURN(const uint64_t found, CompareSwap(word, guess, change(guess)));
    // If `change` leaves the value that was found as it is, reading it was the whole operation.
    if (found == guess || change(found) == found) return found;
    guess = found;
  }
  return absl::DeadlineExceededError(absl::StrCat(
      "other writers have changed the word before every try for ", absl::FormatDuration(timeout_)));
}

}  // namespace mori
