#include "mori/ops/collectives/tests/trial.h"

#include <algorithm>

#include "mori/base/dtype_name.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

constexpr int64_t kGuard = 64;
constexpr uint8_t kUntouched = 0xa5;

Bytes Guarded(const Bytes& bytes) {
  Bytes all(bytes.size() + 2 * kGuard, kUntouched);
  std::ranges::copy(bytes, all.begin() + kGuard);
  return all;
}

Bytes Slice(const Bytes& bytes, int64_t begin, int64_t size) {
  return {bytes.begin() + begin, bytes.begin() + begin + size};
}

void ExpectBytes(Rank& rank, const char* what, const char* data, const Bytes& wanted,
                 int64_t guard) {
  const Bytes all = guard == 0 ? wanted : Guarded(wanted);
  const Bytes found = rank.Read(data - guard, std::ssize(all));
  if (found == all) return;
  const int64_t at = std::ranges::mismatch(found, all).in1 - found.begin();
  ADD_FAILURE() << "byte " << at - guard << " of the " << wanted.size() << " in rank "
                << rank.rank() << "'s " << what << " is " << int{found[at]} << ", and not "
                << int{all[at]};
}

bool Reduces(Call call) { return call == Call::kAllReduce || call == Call::kReduceScatter; }

}  // namespace

Case Case::Random(uint32_t seed, int64_t bytes) {
  std::mt19937 random(seed);
  const auto pick = [&](const auto& choices) { return choices[random() % std::size(choices)]; };
  constexpr Place kPlaces[] = {Place::kOrdinary,  Place::kOrdinary,  Place::kSymmetric,
                               Place::kSymmetric, Place::kSymmetric, Place::kShifted,
                               Place::kMixed};
  Case c{.call = random() % 3 == 0 ? Call::kAllReduce : pick(kCalls), .seed = seed};
  c.dtype = Reduces(c.call) || random() % 2 == 0 ? pick(kReducibleTypes) : DType::kUInt8;
  c.count = static_cast<int64_t>(random() % (bytes / SizeOf(c.dtype) + 1));
  if (random() % 3 == 0) c.count >>= random() % 16;
  c.op = pick(kReduceOps);
  c.algorithm = random() % 5 == 0 ? AllReduceAlgorithm::kAuto : pick(kAlgorithms);
  c.input = pick(kPlaces);
  c.output = pick(kPlaces);
  c.misalignment = random() % 3 == 0 ? static_cast<int>(random() % 16) : 0;
  c.in_place = random() % 3 == 0;
  c.any_bits = random() % 2 == 0;
  c.only_even_in_place = random() % 2 == 0;
  return c;
}

std::string Case::Describe() const {
  return absl::StrCat("call ", call, " of ", count, " ", DTypeName(dtype), ", op ", op, ", ",
                      AlgorithmName(algorithm), ", places ", input, " and ", output, ", off by ",
                      misalignment, in_place ? ", in place" : "", ", seed ", seed);
}

TrialMemory::TrialMemory(Rank& rank, int64_t bytes)
    : rank_(rank),
      half_(RoundUp<int64_t>((bytes + 16) * rank.size(), 256) + 512),
      ordinary_(rank.Allocate(2 * half_)) {
  const absl::StatusOr<SymmetricMemory> memory = rank.comm().Allocate(2 * half_);
  EXPECT_OK(memory);
  symmetric_ = memory.value_or(SymmetricMemory());
}

char* TrialMemory::Buffer(int side, Place place, int misalignment) const {
  const int64_t rank = rank_.rank();
  const int64_t offset = side * half_ + 256;
  if (place == Place::kOrdinary || (place == Place::kMixed && rank % 2 == 0))
    return ordinary_ + offset + misalignment * (rank + 1) % 16;
  return static_cast<char*>(symmetric_.data()) + offset + misalignment +
         (place == Place::kShifted ? 16 * rank : 0);
}

Trial::Trial(const TrialMemory& stage, const Case& c)
    : rank_(stage.rank()), case_(c), bytes_(c.count * SizeOf(c.dtype)) {
  const Call call = c.call;
  if (call == Call::kAllToAll || call == Call::kAllToAllV) case_.in_place = false;
  if (c.only_even_in_place && rank_.rank() % 2 == 1) case_.in_place = false;
  if (call == Call::kBroadcast) case_.in_place = true;
  if (call == Call::kAllReduce && c.algorithm >= AllReduceAlgorithm::kRing) case_.any_bits = false;
  // Across nodes, each node reduces and rounds first.
  if (rank_.spans_nodes()) case_.any_bits = false;
  given_ = InputOf(rank_.rank());
  wanted_ = Wanted();
  input_ = stage.Buffer(0, c.input, c.misalignment);
  output_ = stage.Buffer(1, c.output, c.misalignment);
  const int64_t own = rank_.rank() * bytes_;
  if (case_.in_place && call == Call::kAllGather) {
    rank_.Write(output_ - kGuard, Guarded(Bytes(wanted_.size(), kUntouched)));
    input_ = output_ + own;
    rank_.Write(input_, given_);
    return;
  }
  rank_.Write(input_ - kGuard, Guarded(given_));
  if (case_.in_place) {
    output_ = input_ + (call == Call::kReduceScatter ? own : 0);
  } else {
    rank_.Write(output_ - kGuard, Guarded(Bytes(wanted_.size(), kUntouched)));
  }
}

int64_t Trial::CountOf(int from, int to) const {
  std::minstd_rand random(case_.seed * 7919 + from * 131 + to);
  random.discard(2);
  return random() % 4 == 0 ? 0 : static_cast<int64_t>(random() % (case_.count + 1));
}

Bytes Trial::InputOf(int rank) const {
  const bool one = case_.call == Call::kAllReduce || case_.call == Call::kAllGather ||
                   case_.call == Call::kBroadcast;
  const int64_t count = case_.count * (one ? 1 : rank_.size());
  const uint32_t seed = case_.seed * 1024 + rank;
  return Reduces(case_.call) && !case_.any_bits
             ? OrderFreeValues(seed, count, case_.dtype, case_.op, rank_.spans_nodes())
             : RandomBits(seed, count * SizeOf(case_.dtype));
}

Bytes Trial::Wanted() const {
  if (case_.call == Call::kBroadcast) return InputOf(root());
  const int rank = rank_.rank();
  const int last = rank_.size() - 1;
  std::vector<Bytes> portions;
  for (int from = 0; from <= last; ++from) {
    const Bytes input = InputOf(from);
    if (case_.call != Call::kAllToAllV) {
      portions.push_back(std::ssize(input) == bytes_ ? input : Slice(input, rank * bytes_, bytes_));
      continue;
    }
    portions.insert(portions.begin(), Slice(input, (last - rank) * bytes_,
                                            CountOf(from, rank) * SizeOf(case_.dtype)));
    portions.front().resize(bytes_, kUntouched);
  }
  if (Reduces(case_.call)) return Reduced(portions, case_.dtype, case_.op);
  Bytes all;
  for (const Bytes& portion : portions) all.insert(all.end(), portion.begin(), portion.end());
  return all;
}

absl::Status Trial::Start(Collectives& collectives, int stream_index) const {
  const StreamHandle stream = rank_.stream(stream_index);
  const Case& c = case_;
  switch (c.call) {
    case Call::kAllReduce:
      return collectives.AllReduce(input_, output_, c.count, c.dtype, c.op, stream, c.algorithm);
    case Call::kReduceScatter:
      return collectives.ReduceScatter(input_, output_, c.count, c.dtype, c.op, stream);
    case Call::kAllGather:
      return collectives.AllGather(input_, output_, c.count, c.dtype, stream);
    case Call::kBroadcast:
      return collectives.Broadcast(input_, c.count, c.dtype, root(), stream);
    case Call::kAllToAll:
      return collectives.AllToAll(input_, output_, c.count, c.dtype, stream);
    case Call::kAllToAllV:
      break;
  }
  std::vector<int64_t> sent;
  std::vector<int64_t> received;
  std::vector<int64_t> offsets;
  for (int peer = 0; peer < rank_.size(); ++peer) {
    sent.push_back(CountOf(rank_.rank(), peer));
    received.push_back(CountOf(peer, rank_.rank()));
    offsets.push_back((rank_.size() - 1 - peer) * c.count);
  }
  return collectives.AllToAllV(input_, {sent, offsets}, output_, {received, offsets}, c.dtype,
                               stream);
}

void Trial::CheckOutput() const {
  SCOPED_TRACE(case_.Describe());
  ASSERT_OK(rank_.Finish());
  const bool inside = case_.in_place && case_.call == Call::kReduceScatter;
  ExpectBytes(rank_, "output", output_, wanted_, inside ? 0 : kGuard);
}

void Trial::Check() const {
  CheckOutput();
  SCOPED_TRACE(case_.Describe());
  if (case_.in_place && case_.call != Call::kReduceScatter) return;
  Bytes input = given_;
  if (case_.in_place) std::ranges::copy(wanted_, input.begin() + (output_ - input_));
  ExpectBytes(rank_, "input", input_, input, kGuard);
}

void RunCase(Collectives& collectives, const TrialMemory& stage, const Case& c) {
  const Trial trial(stage, c);
  ASSERT_OK(trial.Start(collectives)) << c.Describe();
  trial.Check();
}

}  // namespace mori::testing
