#include "tests/faults/workload.h"

#include <algorithm>
#include <cstring>

#include "mori/base/signature.h"
#include "mori/base/status.h"

namespace mori::testing {
namespace {

constexpr int kBuffers = 6;
constexpr int64_t kBufferBytes = 1 << 20;
constexpr int64_t kMostWords = kBufferBytes / 4 / 8;  // for each of up to eight ranks
constexpr int64_t kDescriptorBytes = 1024;

// A random number of words. Small counts are as likely as large ones.
int64_t AnyCount(std::mt19937_64& random) {
  const int64_t most = kMostWords >> random() % 13;
  return static_cast<int64_t>(random() % most);
}

// One rank's part of a dispatch, in numbers whose sums are exact.
struct Tokens {
  Tokens(const MoeOptions& shape, uint64_t seed) {
    std::mt19937_64 random(seed);
    count = static_cast<int64_t>(random() % (shape.max_tokens + 1));
    for (int64_t i = 0; i < count * shape.top_k; ++i) {
      ids.push_back(static_cast<int32_t>(random() % (shape.num_experts + 1)) - 1);
      weights.push_back(static_cast<float>(random() % 4));
    }
    first = static_cast<int64_t>(random() % 100'000);
  }
  void AddRow(std::vector<float>& to, int64_t token, int64_t hidden, float factor = 1) const {
    for (int64_t i = 0; i < hidden; ++i)
      to.push_back(factor * static_cast<float>(first + token * hidden + i));
  }
  // How many of a token's slots name one of `experts`.
  int64_t Slots(int64_t token, int top_k, ExpertRange experts) const {
    return std::count_if(&ids[token * top_k], &ids[token * top_k] + top_k,
                         [&](int id) { return id >= experts.begin && id < experts.end; });
  }

  int64_t count;
  int64_t first;
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

std::vector<float> RowsReceived(const MoePlan& plan, int rank, const std::vector<Tokens>& all) {
  const MoeOptions& shape = plan.options();
  const bool by_expert = shape.layout == MoeLayout::kExpert;
  const ExpertRange own = plan.ExpertsOf(rank);
  const int step = by_expert ? 1 : own.end - own.begin;
  std::vector<float> rows;
  for (int expert = own.begin; expert < own.end; expert += step) {
    for (const Tokens& from : all) {
      for (int64_t token = 0; token < from.count; ++token) {
        const int64_t slots = from.Slots(token, shape.top_k, {expert, expert + step});
        for (int64_t i = 0; i < (by_expert ? slots : std::min<int64_t>(slots, 1)); ++i)
          from.AddRow(rows, token, shape.hidden);
      }
    }
  }
  return rows;
}

// What a combine should give, if the experts return their rows unchanged.
std::vector<float> RowsCombined(const MoePlan& plan, int ranks, const Tokens& own) {
  const MoeOptions& shape = plan.options();
  std::vector<float> rows;
  for (int64_t token = 0; token < own.count; ++token) {
    float factor = 0;
    if (shape.layout == MoeLayout::kExpert) {
      for (int64_t i = token * shape.top_k; i < (token + 1) * shape.top_k; ++i)
        factor += own.ids[i] < 0 ? 0 : own.weights[i];
    } else {
      for (int rank = 0; rank < ranks; ++rank)
        factor += own.Slots(token, shape.top_k, plan.ExpertsOf(rank)) > 0 ? 1 : 0;
    }
    own.AddRow(rows, token, shape.hidden, factor);
  }
  return rows;
}

}  // namespace

Workload::Words Workload::WordsOf(int rank, int64_t count) const {
  Words words(count);
  const uint64_t first = SignatureOf(seed_, rank);
  for (int64_t i = 0; i < count; ++i)
    words[i] = static_cast<int32_t>((first + 7919 * i) % 1'000'003);
  return words;
}

char* Workload::Buffer(int index) const { return buffers_.get() + index * kBufferBytes; }

template <class T>
absl::Status Workload::Upload(void* to, const std::vector<T>& values) {
  MORI_RETURN_IF_ERROR(device_.Copy(to, values.data(), values.size() * sizeof(T), stream_.get()));
  return device_.Synchronize(stream_.get());
}

template <class T>
absl::Status Workload::Expect(const char* what, const void* at, const std::vector<T>& wanted) {
  std::vector<T> found(wanted.size());
  MORI_RETURN_IF_ERROR(device_.Synchronize(stream_.get()));
  MORI_RETURN_IF_ERROR(comm_.Check());
  MORI_RETURN_IF_ERROR(device_.Copy(found.data(), at, found.size() * sizeof(T), stream_.get()));
  MORI_RETURN_IF_ERROR(device_.Synchronize(stream_.get()));
  const auto [is, should] = std::ranges::mismatch(found, wanted);
  if (is == found.end()) return absl::OkStatus();
  return {kWrongResult, absl::StrCat("element ", is - found.begin(), " of ", what, " is ", *is,
                                     ", not ", *should)};
}

absl::Status Workload::SetUp(uint64_t seed) {
  random_.seed(seed_ = seed);
  MORI_ASSIGN_OR_RETURN(stream_, device_.NewStream());
  MORI_ASSIGN_OR_RETURN(buffers_, device_.Allocate(kBuffers * kBufferBytes));
  MORI_ASSIGN_OR_RETURN(symmetric_, comm_.Allocate(2 * kBufferBytes));
  MORI_ASSIGN_OR_RETURN(signals_, comm_.Allocate(16));
  MORI_ASSIGN_OR_RETURN(
      collectives_, Collectives::Create(comm_, {.blocks = 2, .workspace_bytes = kBufferBytes / 2}));
  MORI_ASSIGN_OR_RETURN(shmem_, Shmem::Create(comm_));
  MORI_RETURN_IF_ERROR(ReplacePlan());
  MORI_ASSIGN_OR_RETURN(agent_,
                        Agent::Create(absl::StrCat("rank ", comm_.rank()),
                                      {.link = options_.link, .timeout = options_.timeout}));
  return ReplaceRegions();
}

absl::Status Workload::Step(uint64_t seed) {
  random_.seed(seed_ = seed);
  switch (Below(options_.sets_up ? 11 : 6)) {
    case 0:
    case 1:
      return RouteTokens();
    case 2:
      return Reduce();
    case 3:
      return Exchange();
    case 4:
      return PassAround(symmetric_);
    case 5:
      return MoveBlocks();
    case 6:
      return ReplacePlan();
    case 7:
      return ReplaceRegions();
    case 8:
      return UseAllocation();
    case 9:
      return UseRegistration();
    default:
      return UseGroup();
  }
}

absl::Status Workload::ReplacePlan() {
  const MoeOptions shape{.num_experts = comm_.size() + static_cast<int>(Below(12)),
                         .top_k = 1 + static_cast<int>(Below(4)),
                         .max_tokens = 1 + Below(24),
                         .hidden = 1 + Below(600),
                         .dtype = DType::kFloat32,
                         .blocks = 1 + static_cast<int>(Below(2)),
                         .layout = Below(2) == 0 ? MoeLayout::kToken : MoeLayout::kExpert,
                         .split = true};
  MORI_ASSIGN_OR_RETURN(plan_, MoePlan::Create(comm_, shape));
  return absl::OkStatus();
}

absl::Status Workload::RouteTokens() {
  MoePlan& plan = *plan_;
  const MoeOptions& shape = plan.options();
  std::vector<Tokens> all;
  all.reserve(comm_.size());
  for (int rank = 0; rank < comm_.size(); ++rank) all.emplace_back(shape, SignatureOf(seed_, rank));
  const Tokens& own = all[comm_.rank()];
  std::vector<float> rows;
  for (int64_t token = 0; token < own.count; ++token) own.AddRow(rows, token, shape.hidden);
  MORI_RETURN_IF_ERROR(Upload(Buffer(0), rows));
  MORI_RETURN_IF_ERROR(Upload(Buffer(1), own.ids));
  MORI_RETURN_IF_ERROR(Upload(Buffer(2), own.weights));

  const DispatchInput input{.tokens = {Buffer(0), own.count, shape.hidden, shape.dtype},
                            .expert_ids = Buffer(1),
                            .id_dtype = DType::kInt32,
                            .weights = reinterpret_cast<float*>(Buffer(2))};
  const Route route{Buffer(3), kBufferBytes};
  const MoeCall call{stream_.get()};
  const Received got = plan.Views();
  const Rows answers{got.tokens, got.capacity, shape.hidden, shape.dtype};
  const MutableRows out{Buffer(4), own.count, shape.hidden, shape.dtype};
  if (Below(2) == 0) {
    MORI_RETURN_IF_ERROR(plan.Dispatch(input, route, call).status());
    MORI_RETURN_IF_ERROR(plan.Combine(answers, route, out, call));
  } else {
    MORI_RETURN_IF_ERROR(plan.DispatchSend(input, route, call));
    MORI_RETURN_IF_ERROR(plan.DispatchReceive(call).status());
    MORI_RETURN_IF_ERROR(plan.CombineSend(answers, route, out, call));
    MORI_RETURN_IF_ERROR(plan.CombineReceive(call));
  }
  MORI_RETURN_IF_ERROR(Expect("a dispatch", got.tokens, RowsReceived(plan, comm_.rank(), all)));
  return Expect("a combine", out.data, RowsCombined(plan, comm_.size(), own));
}

absl::Status Workload::Reduce() {
  const int64_t count = AnyCount(random_);
  const auto algorithm = static_cast<AllReduceAlgorithm>(Below(5));
  char* const input = Below(2) == 0 ? Buffer(0) : static_cast<char*>(symmetric_.data());
  char* const output = Below(2) == 0 ? input : Buffer(1);
  Words sums(count);
  for (int rank = 0; rank < comm_.size(); ++rank)
    std::ranges::transform(sums, WordsOf(rank, count), sums.begin(), std::plus());
  MORI_RETURN_IF_ERROR(Upload(input, WordsOf(comm_.rank(), count)));
  MORI_RETURN_IF_ERROR(collectives_->AllReduce(input, output, count, DType::kInt32, ReduceOp::kSum,
                                               stream_.get(), algorithm));
  return Expect("an all-reduce", output, sums);
}

absl::Status Workload::Exchange() {
  const int64_t count = AnyCount(random_) / 4;
  const bool gathers = Below(2) == 0;
  Words wanted;
  for (int rank = 0; rank < comm_.size(); ++rank) {
    const Words words = WordsOf(rank, count * (gathers ? 1 : comm_.rank() + 1));
    wanted.insert(wanted.end(), words.end() - count, words.end());
  }
  MORI_RETURN_IF_ERROR(Upload(Buffer(0), WordsOf(comm_.rank(), count * comm_.size())));
  const auto call = gathers ? &Collectives::AllGather : &Collectives::AllToAll;
  MORI_RETURN_IF_ERROR(
      std::invoke(call, *collectives_, Buffer(0), Buffer(1), count, DType::kInt32, stream_.get()));
  return Expect(gathers ? "an all-gather" : "an all-to-all", Buffer(1), wanted);
}

// Each rank puts to the second half of the next rank's `memory`, and counts the put in that rank's
// signals.
absl::Status Workload::PassAround(const SymmetricMemory& memory) {
  const int64_t count = AnyCount(random_);
  const SymmetricPtr<int32_t> place = memory.At<int32_t>(memory.bytes() / 2);
  const StreamHandle stream = stream_.get();
  ++passes_;
  MORI_RETURN_IF_ERROR(Upload(Buffer(0), WordsOf(comm_.rank(), count)));
  MORI_RETURN_IF_ERROR(
      shmem_->AtomicOnStream(AtomicOp::kAdd, signals_.At<uint64_t>(8), 3, Neighbour(1), stream));
  MORI_RETURN_IF_ERROR(shmem_->PutSignal(place, reinterpret_cast<int32_t*>(Buffer(0)), count,
                                         signals_.At<uint64_t>(), passes_, SignalOp::kSet,
                                         Neighbour(1), stream));
  MORI_RETURN_IF_ERROR(
      shmem_->WaitUntil(signals_.At<uint64_t>(), Compare::kEq, passes_, Neighbour(-1), stream));
  MORI_RETURN_IF_ERROR(Expect("a put", place.local(), WordsOf(Neighbour(-1), count)));
  MORI_RETURN_IF_ERROR(Expect("the signals", signals_.data(), std::vector{passes_, 3 * passes_}));
  MORI_RETURN_IF_ERROR(shmem_->Barrier(stream));
  MORI_RETURN_IF_ERROR(device_.Synchronize(stream));
  return comm_.Check();
}

absl::Status Workload::UseAllocation() {
  MORI_ASSIGN_OR_RETURN(SymmetricMemory memory, comm_.Allocate(kBufferBytes));
  MORI_RETURN_IF_ERROR(PassAround(memory));
  return comm_.Free(memory);
}

absl::Status Workload::UseRegistration() {
  const bool spoiled = options_.spoils_registration != nullptr && *options_.spoils_registration;
  MORI_ASSIGN_OR_RETURN(
      SymmetricMemory memory,
      comm_.Register(spoiled ? reinterpret_cast<char*>(4096) : Buffer(5), kBufferBytes));
  MORI_RETURN_IF_ERROR(PassAround(memory));
  return comm_.Free(memory);
}

absl::Status Workload::UseGroup() {
  MORI_ASSIGN_OR_RETURN(std::optional<Communicator> group, comm_.Split(0));
  MORI_RETURN_IF_ERROR(group->SetTimeout(options_.timeout));
  MORI_RETURN_IF_ERROR(group->HostBarrier());
  return comm_.HostBarrier();
}

absl::Status Workload::ReplaceRegions() {
  const StreamHandle stream = stream_.get();
  MORI_RETURN_IF_ERROR(comm_.HostBarrier());  // after the last transfers
  next_.reset();
  own_.reset();
  const RegionOptions options{.device = &device_};
  MORI_ASSIGN_OR_RETURN(own_, Below(2) == 0 ? agent_->Allocate(kBufferBytes, options)
                                            : agent_->Register(Buffer(5), kBufferBytes, options));
  // The descriptors travel with their lengths in the last word.
  const std::string descriptor = own_->Descriptor();
  Words padded(kDescriptorBytes / 4);
  std::memcpy(padded.data(), descriptor.data(), std::min<size_t>(descriptor.size(), 1000));
  padded.back() = static_cast<int32_t>(descriptor.size());
  MORI_RETURN_IF_ERROR(Upload(Buffer(0), padded));
  MORI_RETURN_IF_ERROR(
      collectives_->AllGather(Buffer(0), Buffer(1), std::ssize(padded), DType::kInt32, stream));
  MORI_RETURN_IF_ERROR(Expect("a descriptor", Buffer(1) + comm_.rank() * kDescriptorBytes, padded));
  MORI_RETURN_IF_ERROR(device_.Copy(padded.data(), Buffer(1) + Neighbour(1) * kDescriptorBytes,
                                    kDescriptorBytes, stream));
  MORI_RETURN_IF_ERROR(device_.Synchronize(stream));
  absl::StatusOr<RemoteRegion> next =
      agent_->Attach({reinterpret_cast<char*>(padded.data()), static_cast<size_t>(padded.back())});
  // An agent that does not answer has no name yet, so the error gets its rank from here.
  MORI_RETURN_IF_ERROR(Annotate(next.status(), absl::StrCat("attaching rank ", Neighbour(1))));
  next_ = *std::move(next);
  return comm_.HostBarrier();
}

// Writes blocks to the next rank in reverse order, and reads them back in one piece. The source,
// the destination and the place to read into are each a quarter of the region.
absl::Status Workload::MoveBlocks() {
  constexpr int64_t kTheirs = kBufferBytes / 4;
  constexpr int64_t kBack = 2 * kTheirs;
  const int64_t blocks = 1 + Below(8);
  const int64_t words = AnyCount(random_) / blocks;
  const int64_t block_bytes = 4 * words;
  const int64_t bytes = blocks * block_bytes;
  const Words sent = WordsOf(comm_.rank(), blocks * words);
  Words wanted;
  std::vector<int64_t> here;
  std::vector<int64_t> there;
  for (int64_t i = 0; i < blocks; ++i) {
    here.push_back(i * block_bytes);
    there.push_back(kTheirs + (blocks - 1 - i) * block_bytes);
    wanted.insert(wanted.begin(), sent.begin() + i * words, sent.begin() + (i + 1) * words);
  }
  const auto finish = [](const absl::StatusOr<Transfer>& transfer) {
    return transfer.ok() ? transfer->Wait(absl::InfiniteDuration()).status() : transfer.status();
  };
  MORI_RETURN_IF_ERROR(Upload(own_->data(), sent));
  MORI_RETURN_IF_ERROR(finish(agent_->Write({&*own_, &*next_, here, there, {&block_bytes, 1}})));
  MORI_RETURN_IF_ERROR(
      finish(agent_->Read({&*own_, &*next_, {&kBack, 1}, {&kTheirs, 1}, {&bytes, 1}})));
  return Expect("a transfer", static_cast<char*>(own_->data()) + kBack, wanted);
}

}  // namespace mori::testing
