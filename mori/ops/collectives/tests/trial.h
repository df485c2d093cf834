// One collective call on one rank, with its buffers, their guard bytes and the right answer.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "mori/ops/collectives/collectives.h"
#include "tests/support/reductions.h"

namespace mori::testing {

enum class Call : uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kAllToAll,
  kAllToAllV,
};
inline constexpr Call kCalls[] = {Call::kAllReduce, Call::kReduceScatter, Call::kAllGather,
                                  Call::kBroadcast, Call::kAllToAll,      Call::kAllToAllV};
inline constexpr AllReduceAlgorithm kAlgorithms[] = {
    AllReduceAlgorithm::kOneShot, AllReduceAlgorithm::kTwoShot, AllReduceAlgorithm::kRing,
    AllReduceAlgorithm::kRecursiveDoubling};

enum class Place : uint8_t {
  kOrdinary,
  kSymmetric,
  kShifted,  // symmetric, at another offset on each rank
  kMixed,    // symmetric on the odd ranks
};

// A call and the kinds of its buffers. All ranks have the same case.
struct Case {
  // A case of any call, with up to `bytes` for each rank.
  static Case Random(uint32_t seed, int64_t bytes);
  std::string Describe() const;

  Call call = Call::kAllReduce;
  int64_t count = 0;  // in an AllToAllV, the largest count
  DType dtype = DType::kBFloat16;
  ReduceOp op = ReduceOp::kSum;
  AllReduceAlgorithm algorithm{};
  Place input = Place::kOrdinary;
  Place output = Place::kOrdinary;
  int misalignment = 0;  // in bytes; ordinary memory has another on each rank
  bool in_place = false;
  bool only_even_in_place = false;
  bool any_bits = true;  // use arbitrary values, if the reduction's order is the reference's
  uint32_t seed = 1;     // also picks the root
};

// Memory for the trials of one rank.
class TrialMemory {
 public:
  // Collective. For cases of up to `bytes` for each rank.
  TrialMemory(Rank& rank, int64_t bytes);

  Rank& rank() const { return rank_; }
  // A buffer with room for guard bytes on both sides. `side` is 0 or 1.
  char* Buffer(int side, Place place, int misalignment) const;

 private:
  Rank& rank_;
  int64_t half_;
  SymmetricMemory symmetric_;
  char* ordinary_;
};

class Trial {
 public:
  // Writes the buffers.
  Trial(const TrialMemory& stage, const Case& c);

  absl::Status Start(Collectives& collectives, int stream = 0) const;
  // Waits, and checks the output, the guard bytes, and that the input is as it was.
  void Check() const;
  void CheckOutput() const;

  char* input() const { return input_; }
  char* output() const { return output_; }
  int64_t input_bytes() const { return std::ssize(given_); }
  int64_t output_bytes() const { return std::ssize(wanted_); }

 private:
  Bytes InputOf(int rank) const;
  Bytes Wanted() const;
  // An AllToAllV's portions lie in reverse order, each in a place of `count` elements.
  int64_t CountOf(int from, int to) const;
  int root() const { return static_cast<int>(case_.seed % rank_.size()); }

  Rank& rank_;
  Case case_;
  int64_t bytes_;
  Bytes given_;
  Bytes wanted_;
  char* input_;
  char* output_;
};

// Runs a whole trial: writes the buffers, makes the call, and checks it.
void RunCase(Collectives& collectives, const TrialMemory& stage, const Case& c);

}  // namespace mori::testing
