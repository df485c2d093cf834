#include "mori/net/tests/ends.h"

#include <atomic>
#include <random>

#include "mori/base/socket.h"
#include "mori/kernels/cpu_lane.h"
#include "tests/support/lane_device.h"

namespace mori::testing {
namespace {

constexpr absl::Duration kTime = absl::Seconds(60);

}  // namespace

Device* PlayedGpu() {
#ifdef MORI_SANITIZER
  return nullptr;
#else
  return &LaneDevice(32);
#endif
}

uint64_t TestMemory::Word(int64_t offset) const {
  return CpuLane::LoadAcquire(reinterpret_cast<uint64_t*>(data() + offset));
}

End::End(net::ConnectionOptions options, std::shared_ptr<net::Loop> loop)
    : loop_(loop != nullptr ? std::move(loop) : net::Loop::Start().value()) {
  options.regions = &regions_;
  const std::scoped_lock lock(*loop_);
  connection_ = net::Connection::Create(*loop_, options);
  loop_->Add(*this);
}

End::~End() {
  const std::scoped_lock lock(*loop_);
  loop_->Remove(*this);
  connection_.reset();
  for (TestMemory& memory : memories_) memory.region->LeaveNics();
}

TestMemory& End::NewMemory(int64_t bytes, Device* gpu, RdmaAccess access) {
  static std::atomic<uint32_t> last_key = 0;
  const uint32_t key = last_key += 2;
  std::vector<uint64_t> words((bytes + 7) / 8);
  std::ranges::generate(words, std::mt19937_64(key));
  auto region = std::make_shared<net::Region>(
      net::RemoteAddress{key, 1 << 20}, std::span(reinterpret_cast<char*>(words.data()), bytes),
      gpu, access);
  const std::scoped_lock lock(*loop_);
  regions_.Add(region);
  return memories_.emplace_back(std::move(words), std::move(region));
}

void End::Withdraw(TestMemory& memory) {
  const std::scoped_lock lock(*loop_);
  regions_.Remove(*memory.region);
  connection_->Withdraw(*memory.region);
  EXPECT_OK(Await([&] { return !connection_->Uses(*memory.region); }));
  memory.region->LeaveNics();
}

void End::Watch(net::Poller& poller) {
  if (status_.ok()) connection_->Watch(poller);
}

net::Pace End::Progress(int64_t slice) {
  if (!status_.ok()) return net::Pace::kIdle;
  const absl::StatusOr<net::Pace> pace = connection_->Progress(slice);
  status_ = pace.status();
  for (const net::Refusal& refusal : connection_->TakeRefusals()) refusals_.push_back(refusal);
  return pace.value_or(net::Pace::kIdle);
}

absl::Status End::Await(absl::FunctionRef<bool()> done) {
  loop_->Nudge();
  if (!loop_->Await(Deadline(kTime), [&] { return !status_.ok() || done(); }).value_or(false))
    return absl::DeadlineExceededError("the connection does not get on");
  return status_;
}

void End::Post(net::Op op) {
  const std::scoped_lock lock(*loop_);
  int64_t left = op.bytes;
  do {
    ASSERT_OK(Await([&] { return !connection_->full(); }));
    op.bytes = std::min(left, net::kMaxOpBytes);
    connection_->Post(op);
    left -= op.bytes;
    op.remote = op.remote + op.bytes;
    if (left > 0) op.local += op.bytes;
  } while (left > 0);
  loop_->Nudge();
}

absl::Status End::Complete() {
  const std::scoped_lock lock(*loop_);
  return Await([&] { return connection_->completed() == connection_->posted(); });
}

absl::Status End::Quiet() {
  Post({.code = net::OpCode::kQuiet});
  return Complete();
}

std::vector<net::Refusal> End::TakeRefusals() {
  const std::scoped_lock lock(*loop_);
  return std::exchange(refusals_, {});
}

net::Traffic End::traffic() {
  const std::scoped_lock lock(*loop_);
  return connection_->traffic();
}

absl::Status End::AwaitFailure() {
  const std::scoped_lock lock(*loop_);
  return Await([] { return false; });
}

std::pair<Fd, Fd> JoinedSockets() {
  const Fd listener = ListenTcp({"127.0.0.1", 0}).value();
  Fd one = ConnectTcp({"127.0.0.1", PortOf(listener).value()}, Deadline(kTime)).value();
  EXPECT_TRUE(WaitFor(listener, POLLIN, Deadline(kTime)));
  return {std::move(one), Accept(listener).value()};
}

void Join(End& one, End& other, const SocketWrapper& wrap) {
  auto [first, second] = JoinedSockets();
  for (const auto& [end, fd] : {std::pair(&one, &first), std::pair(&other, &second)}) {
    const std::scoped_lock lock(end->loop());
    end->connection().Start(wrap ? wrap(std::move(*fd))
                                 : std::make_unique<net::Socket>(std::move(*fd)));
    end->loop().Nudge();
  }
}

}  // namespace mori::testing
