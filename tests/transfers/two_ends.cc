#include "tests/transfers/two_ends.h"

#include <sys/socket.h>

#include <thread>

#include "mori/base/socket.h"
#include "tests/support/flags.h"
#include "tests/support/random_bytes.h"
#include "tests/transfers/lazy_gpu.h"
#include "tests/transfers/resources.h"

namespace mori::testing {
namespace {

absl::StatusOr<Device*> Open(const std::string& name) {
  return name == "lazy" ? &LazyGpu::Get() : Device::Open(name);
}

std::pair<Fd, Fd> SocketPair(bool local) {
  if (local) {
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends), 0);
    return {Fd(ends[0]), Fd(ends[1])};
  }
  const Fd listener = ListenTcp({"127.0.0.1"}).value();
  const Deadline deadline(absl::Seconds(30));
  Fd client = ConnectTcp({"127.0.0.1", PortOf(listener).value()}, deadline).value();
  WaitFor(listener, POLLIN, deadline);
  return {std::move(client), Accept(listener).value()};
}

}  // namespace

std::string TestBuffer::Read() const {
  std::string bytes(buffer->size(), 0);
  EXPECT_OK(device->Copy(bytes.data(), buffer->data(), buffer->size(), nullptr));
  EXPECT_OK(device->Synchronize(nullptr));
  return bytes;
}

void TestBuffer::Write(const std::string& bytes) {
  model = bytes;
  EXPECT_OK(device->Copy(buffer->data(), bytes.data(), buffer->size(), nullptr));
  EXPECT_OK(device->Synchronize(nullptr));
}

void TwoEnds::SetUp() {
  for (const char* name : {GetParam().local, GetParam().remote}) {
    const absl::Status status = Open(name).status();
    if (!status.ok() && !TheFlags().require_gpu) GTEST_SKIP() << status;
    ASSERT_OK(status);
  }
  const LinkKind kind = GetParam().kind;
  const bool local = kind != LinkKind::kTcp && kind != LinkKind::kVerbs;
  if (GetParam().soft_nics) network_.emplace(*GetParam().soft_nics);
  auto control = SocketPair(local);
  auto data = SocketPair(local);
  data_socket_ = data.first.get();
  const auto setup = [&](int side, Fd& own_control, Fd& own_data) {
    loops_[side] = net::Loop::Start().value();
    io::SessionSetup own{loops_[side],
                         MessageSocket(std::move(own_control)),
                         MessageSocket(std::move(own_data)),
                         local,
                         {"peer"},
                         "nonce",
                         GetParam().timeout};
    own.on_notification = [this](std::string bytes, absl::FunctionRef<void()> confirm) {
      notifications_.push_back(std::move(bytes));
      confirm();
      return absl::OkStatus();
    };
    if (kind != LinkKind::kVerbs) return own;
    const Settings settings{.transport = Transport::kVerbs,
                            .rdma_devices = side == 0 ? "rxe0,rxe2" : "rxe1,rxe3"};
    own.connection = {.nics = network_ ? network_->Open(side) : net::OpenNics(settings).value(),
                      .rail = {.depth = 16},
                      .patience_for_rails = own.timeout};
    return own;
  };
  const auto run = [this](io::Session& session) {
    ++running_;
    session.Run([this](io::Session& /*session*/) { --running_; });
  };
  target_ = io::Target::Create(setup(1, control.second, data.second), directory_).value();
  run(*target_);
  io::SessionSetup own = setup(0, control.first, data.first);
  io::InitiatorOptions options;
  if (local) options.greeting = own.control.Await(Deadline(own.timeout)).value();
  // The link is told that the target is another process.
  if (kind == LinkKind::kCrossMemory || GetParam().allocated) options.greeting.bytes[8] = '?';
  initiator_ = io::Initiator::Create(std::move(own), std::move(options)).value();
  run(*initiator_);
  Lock();
  ASSERT_TRUE(RunUntil([&] { return initiator_->Ready().value(); }));
}

void TwoEnds::TearDown() {
  if (initiator_ == nullptr) return;
  initiator_->Close(absl::CancelledError(""), absl::CancelledError(""));
  StepInitiator();
  StepTarget();
  Unlock();
  EXPECT_TRUE(Eventually([&] { return running_ == 0; }));
}

void TwoEnds::Lock(bool with_target) {
  loops_[0]->lock();
  if (with_target) loops_[1]->lock();
}

void TwoEnds::Unlock(bool with_target) {
  if (with_target) loops_[1]->unlock();
  loops_[0]->unlock();
}

TestBuffer TwoEnds::Make(const char* device, int64_t bytes, bool allocated, bool writable) {
  TestBuffer made{Open(device).value()};
  Device* const gpu = made.device->info().kind == DeviceKind::kCpu ? nullptr : made.device;
  if (!allocated) made.memory = made.device->Allocate(bytes).value();
  made.buffer = (allocated ? io::Buffer::Allocate(bytes, *made.device, writable)
                           : io::Buffer::Wrap(made.memory.get(), bytes, gpu, writable))
                    .value();
  kept_.push_back(made);
  made.Write(RandomBytes(bytes));
  return made;
}

TestBuffer TwoEnds::Remote(int64_t bytes, bool writable) {
  return Share(Make(GetParam().remote, bytes, GetParam().allocated, writable));
}

TestBuffer TwoEnds::Share(TestBuffer shared) {
  directory_->Add(shared.buffer);
  shared.remote = initiator_->Attach(directory_->PassFor(*shared.buffer));
  EXPECT_TRUE(RunUntil([&] { return shared.remote->answered; }));
  if (Device* const local = Open(GetParam().local).value();
      local->info().kind != DeviceKind::kCpu) {
    Unlock();
    EXPECT_OK(initiator_->SetUp(*local, *shared.remote));
    Lock();
  }
  return shared;
}

std::shared_ptr<Outcome> TwoEnds::Start(std::shared_ptr<const io::Plan> plan) {
  auto outcome = std::make_shared<Outcome>();
  outcome->work = std::make_shared<io::Work>(std::move(plan));
  outcome->work->finished = [outcome](io::Work& work) { outcome->status = work.status; };
  initiator_->Start(outcome->work);
  return outcome;
}

std::shared_ptr<Outcome> TwoEnds::Move(io::Op op, TestBuffer& local, TestBuffer& remote,
                                       const std::vector<io::Piece>& pieces) {
  io::Plan plan{op, {{local.buffer, remote.remote}}};
  for (const io::Piece& piece : pieces) {
    plan.parts[0].Add(piece);
    plan.bytes += piece.bytes;
    if (op == io::Op::kWrite) {
      local.model.copy(&remote.model[piece.remote], piece.bytes, piece.local);
    } else {
      remote.model.copy(&local.model[piece.local], piece.bytes, piece.remote);
    }
  }
  return Start(std::move(plan));
}

std::shared_ptr<Outcome> TwoEnds::Atomic(const TestBuffer& remote, int64_t offset, AtomicOp op,
                                         uint64_t operand, uint64_t expected) {
  const auto word = std::make_shared<uint64_t>();
  const auto local = io::Buffer::Wrap(word.get(), 8, nullptr, /*writable=*/true).value();
  auto outcome = Start(
      {io::Op::kAtomic, {{local, remote.remote, {{0, offset, 8}}}}, 8, op, operand, expected});
  if (outcome->status) return outcome;
  outcome->work->finished = [outcome, word](io::Work& work) {
    outcome->status = work.status;
    outcome->fetched = *word;
  };
  return outcome;
}

// Once the sessions say that the loops may sleep, the loops' threads take over. So a wake-up that
// they miss is a failure.
bool TwoEnds::RunUntil(absl::FunctionRef<bool()> done, bool with_target) {
  net::Pace pace = net::Pace::kMoving;
  for (const Deadline deadline(absl::Seconds(60)); !done() && !deadline.passed();) {
    if (pace > net::Pace::kWaiting) {
      pace = loops_[0]->Step(net::kLongSlice);
      if (with_target) pace = std::max(pace, loops_[1]->Step(net::kLongSlice));
      if (pace == net::Pace::kPolling) std::this_thread::yield();
      continue;
    }
    Unlock(with_target);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    Lock(with_target);
  }
  return done();
}

absl::Status TwoEnds::Finish(const std::shared_ptr<Outcome>& outcome, bool with_target) {
  RunUntil([&] { return outcome->status.has_value(); }, with_target);
  return outcome->status.value_or(absl::NotFoundError("it has not finished"));
}

}  // namespace mori::testing
