#include "tools/benchmarks/transfer_bench.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <random>

#include "mori/base/deadline.h"
#include "mori/base/signature.h"
#include "mori/base/status.h"
#include "mori/io/agent.h"
#include "tools/benchmarks/socket_stream.h"

namespace mori::bench {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 40;

// One rank's part in a transfer or in its floor, from submission to completion.
using Call = std::function<absl::Status()>;

struct Shape {
  int64_t bytes() const { return pieces * piece_bytes; }

  // Where the pieces lie on `rank`: all over its first bytes(), in an order of its own.
  std::vector<int64_t> OffsetsOn(int rank) const {
    std::vector<int64_t> offsets(pieces);
    for (int64_t i = 0; i < pieces; ++i) offsets[i] = i * piece_bytes;
    std::ranges::shuffle(offsets, std::mt19937_64(SignatureOf(rank, pieces)));
    return offsets;
  }

  int64_t pieces = 1;
  int64_t piece_bytes = 0;
  const char* suffix = "";  // the end of the operation's name
};

int SenderOf(Direction direction) { return direction == Direction::kWrite ? 0 : 1; }

class TransferBench {
 public:
  TransferBench(Harness& harness, const Agent& agent, const LocalRegion& local, Timing timing)
      : harness_(harness), agent_(agent), local_(local), timing_(timing) {}

  // Collective. Attaches rank 1's region on rank 0, and sets up the floor that suits their link.
  absl::Status Connect() {
    MORI_ASSIGN_OR_RETURN(const std::vector<std::string> descriptors,
                          harness_.GatherBytes(local_.Descriptor()));
    if (rank() == 0) {
      MORI_ASSIGN_OR_RETURN(remote_, agent_.Attach(descriptors[1]));
      MORI_ASSIGN_OR_RETURN(link_, agent_.LinkBetween(local_, *remote_));
    }
    MORI_ASSIGN_OR_RETURN(const std::vector<int64_t> links,
                          harness_.Gather(static_cast<int64_t>(link_)));
    link_ = static_cast<LinkKind>(links[0]);
    if (link_ != LinkKind::kTcp) return absl::OkStatus();
    MORI_ASSIGN_OR_RETURN(socket_, SocketStream::Connect(harness_, 1 - rank()));
    return absl::OkStatus();
  }

  LinkKind link() const { return link_; }
  const char* floor_name() const { return socket_ ? "socket" : on_cpu() ? "memcpy" : "copy"; }

  // Collective.
  absl::StatusOr<Measurement> Measure(Direction direction, const Shape& shape) {
    const int64_t bytes = shape.bytes();
    ++round_;
    MORI_RETURN_IF_ERROR(harness_.Copy(local_.data(), DataOf(rank(), bytes).data(), bytes));
    std::vector<Call> kinds(2);
    MORI_ASSIGN_OR_RETURN(kinds[0], Transferring(direction, shape));
    MORI_ASSIGN_OR_RETURN(kinds[1], socket_ ? Streaming(direction, bytes) : Copying(bytes));
    const int steps = timing_.StepsFor(bytes, on_cpu() || link_ != LinkKind::kMapped);
    MORI_ASSIGN_OR_RETURN(const std::vector<double> us, Time(kinds, steps));
    MORI_RETURN_IF_ERROR(HandBack());
    MORI_RETURN_IF_ERROR(Check(direction, shape));
    return Measurement{
        .op = absl::StrCat(direction == Direction::kWrite ? "write" : "read", shape.suffix),
        .bytes = 2 * bytes,
        .median_us = us[0],
        .floor_us = us[1],
        .message_bytes = bytes,
        .steps = steps};
  }

 private:
  int rank() const { return harness_.communicator().rank(); }
  Device& device() const { return harness_.communicator().device(); }
  bool on_cpu() const { return device().info().kind == DeviceKind::kCpu; }

  // What `owner`'s region starts this round with.
  std::vector<char> DataOf(int owner, int64_t bytes) const {
    return Noise(SignatureOf(owner, round_), bytes);
  }

  absl::StatusOr<Call> Transferring(Direction direction, const Shape& shape) const {
    if (!remote_) return Call(absl::OkStatus);
    const std::vector<int64_t> here = shape.OffsetsOn(0);
    const std::vector<int64_t> there = shape.OffsetsOn(1);
    const Pieces pieces{&local_, &*remote_, here, there, {&shape.piece_bytes, 1}};
    MORI_ASSIGN_OR_RETURN(const Batch batch, agent_.Prepare(direction, {&pieces, 1}));
    return Call([batch]() -> absl::Status {
      MORI_ASSIGN_OR_RETURN(const Transfer transfer, batch.Post());
      // The agent fails a transfer whose peer makes no progress.
      return transfer.Wait(absl::InfiniteDuration()).status();
    });
  }

  // Memory that is random, and touched: pages that were never written would all be one page of
  // zeros.
  absl::StatusOr<Memory> FloorMemory(Device& owner, int64_t bytes) const {
    MORI_ASSIGN_OR_RETURN(Memory memory, owner.Allocate(bytes));
    MORI_RETURN_IF_ERROR(owner.info().kind == DeviceKind::kCpu
                             ? owner.Copy(memory.get(), Noise(1, bytes).data(), bytes, nullptr)
                             : harness_.Copy(memory.get(), Noise(1, bytes).data(), bytes));
    return memory;
  }

  // The floor of every link but TCP: the device's copy, which on the CPU is the C library's.
  absl::StatusOr<Call> Copying(int64_t bytes) const {
    if (rank() != 0) return Call(absl::OkStatus);
    MORI_ASSIGN_OR_RETURN(const Memory from, FloorMemory(device(), bytes));
    MORI_ASSIGN_OR_RETURN(const Memory to, FloorMemory(device(), bytes));
    return Call([this, from, to, bytes] {
      MORI_RETURN_IF_ERROR(device().Copy(to.get(), from.get(), bytes, harness_.stream()));
      return device().Synchronize(harness_.stream());
    });
  }

  // The floor of TCP: a socket between host buffers. One byte goes the other way: a write's answer,
  // or a read's request.
  absl::StatusOr<Call> Streaming(Direction direction, int64_t bytes) const {
    MORI_ASSIGN_OR_RETURN(Device* const cpu, Device::Open("cpu"));
    MORI_ASSIGN_OR_RETURN(const Memory memory, FloorMemory(*cpu, bytes));
    return Call([this, memory, direction, bytes] {
      char byte = 0;
      const std::span<char> one(&byte, 1);
      const std::span<char> all(memory.get(), bytes);
      const auto [out, back] =
          direction == Direction::kWrite ? std::pair(all, one) : std::pair(one, all);
      MORI_RETURN_IF_ERROR(rank() == 0 ? socket_->Send(out) : socket_->Receive(out));
      return rank() == 0 ? socket_->Receive(back) : socket_->Send(back);
    });
  }

  // Like Harness::Time(), but on this rank's clock, and with no graph: each call waits for its end.
  absl::StatusOr<std::vector<double>> Time(const std::vector<Call>& kinds, int steps) const {
    using Clock = std::chrono::steady_clock;
    std::vector<std::vector<double>> times(kinds.size());
    for (int repeat = -1; repeat < timing_.repeats; ++repeat) {  // the first is a warm-up
      harness_.progress().Before(repeat, timing_.repeats);
      for (size_t kind = 0; kind < kinds.size(); ++kind) {
        MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
        const Clock::time_point start = Clock::now();
        for (int step = 0; step < steps; ++step) MORI_RETURN_IF_ERROR(kinds[kind]());
        const std::chrono::duration<double, std::micro> time = Clock::now() - start;
        if (repeat >= 0) times[kind].push_back(time.count() / steps);
      }
    }
    MORI_RETURN_IF_ERROR(harness_.communicator().HostBarrier());
    return Medians(std::move(times));
  }

  // A target knows by a notification that its agent's thread is done with its memory.
  absl::Status HandBack() const {
    if (rank() == 0) return agent_.Notify("rank 1", "done");
    MORI_ASSIGN_OR_RETURN(const std::vector<Notification> heard,
                          agent_.Notifications(kDefaultTimeout));
    return heard.empty() ? absl::DeadlineExceededError("rank 0 did not say that it was done")
                         : absl::OkStatus();
  }

  // Both ranks must now have the sender's pieces, each at its own offsets.
  absl::Status Check(Direction direction, const Shape& shape) const {
    std::vector<char> found(shape.bytes());
    MORI_RETURN_IF_ERROR(harness_.Copy(found.data(), local_.data(), shape.bytes()));
    const std::vector<char> sent = DataOf(SenderOf(direction), shape.bytes());
    const std::vector<int64_t> from = shape.OffsetsOn(SenderOf(direction));
    const std::vector<int64_t> to = shape.OffsetsOn(rank());
    for (int64_t i = 0; i < shape.pieces; ++i) {
      if (std::memcmp(&found[to[i]], &sent[from[i]], shape.piece_bytes) != 0)
        return harness_.Wrong(absl::StrCat("bytes in piece ", i));
    }
    return absl::OkStatus();
  }

  Harness& harness_;
  const Agent& agent_;
  const LocalRegion& local_;
  Timing timing_;
  std::optional<RemoteRegion> remote_;  // on rank 0
  LinkKind link_ = LinkKind::kMapped;
  std::optional<SocketStream> socket_;  // if the link is TCP
  int64_t round_ = 0;
};

absl::StatusOr<std::vector<Shape>> ShapesOf(const TransferBenchOptions& options) {
  MORI_RETURN_IF_ERROR(CheckRange("pieces", options.pieces, 0, 1 << 24));
  MORI_RETURN_IF_ERROR(CheckRange("the piece size", options.piece_bytes, 1,
                                  kMaxBytes / std::max(options.pieces, 1)));
  std::vector<Shape> shapes;
  shapes.reserve(options.sizes.size() + 1);
  for (const int64_t bytes : options.sizes) {
    MORI_RETURN_IF_ERROR(CheckRange("a size", bytes, 1, kMaxBytes));
    shapes.push_back({1, bytes});
  }
  if (options.pieces > 0) shapes.push_back({options.pieces, options.piece_bytes, "_scattered"});
  return shapes;
}

absl::StatusOr<LocalRegion> NewRegion(Harness& harness, const Agent& agent, int64_t bytes,
                                      bool allocated) {
  const RegionOptions options{.device = &harness.communicator().device()};
  if (allocated) return agent.Allocate(bytes, options);
  MORI_ASSIGN_OR_RETURN(char* const data, harness.Allocate(bytes));
  return agent.Register(data, bytes, options);
}

}  // namespace

absl::StatusOr<Report> RunTransferBench(Communicator& communicator,
                                        const TransferBenchOptions& options, Timing timing) {
  if (communicator.size() != 2)
    return InvalidArgument("this benchmark is for 2 ranks, but there are ", communicator.size());
  MORI_ASSIGN_OR_RETURN(const std::vector<Shape> shapes, ShapesOf(options));
  int64_t most = 0;
  for (const Shape& shape : shapes) most = std::max(most, shape.bytes());
  MORI_ASSIGN_OR_RETURN(Harness harness, Harness::Create(communicator));
  MORI_ASSIGN_OR_RETURN(const Agent agent, Agent::Create(absl::StrCat("rank ", communicator.rank()),
                                                         {.link = options.link}));
  MORI_ASSIGN_OR_RETURN(const LocalRegion local,
                        NewRegion(harness, agent, most, options.allocated));
  TransferBench bench(harness, agent, local, timing);
  MORI_RETURN_IF_ERROR(bench.Connect());

  Report report = harness.NewReport();
  report.numbers = {{"pieces", options.pieces}, {"piece_bytes", options.piece_bytes}};
  report.words = {{"memory", options.allocated ? "allocated" : "registered"},
                  {"link", LinkName(bench.link())},
                  {"floor", bench.floor_name()}};
  for (const Shape& shape : shapes) {
    for (const Direction direction : {Direction::kWrite, Direction::kRead}) {
      MORI_ASSIGN_OR_RETURN(report.measurements.emplace_back(), bench.Measure(direction, shape));
    }
  }
  // Rank 0 lets go of rank 1's memory before that is freed.
  if (communicator.rank() == 0) MORI_RETURN_IF_ERROR(agent.Close());
  MORI_RETURN_IF_ERROR(communicator.HostBarrier());  // every rank's results were right
  return report;
}

}  // namespace mori::bench
