#include "tests/transfers/two_ends.h"

#include <sys/socket.h>

#include "mori/base/socket.h"
#include "mori/transport/node_link.h"
#include "tests/support/flags.h"
#include "tests/support/random_bytes.h"
#include "tests/transfers/lazy_gpu.h"

namespace mori::testing {
namespace {

using transport::Direct;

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
  const Direct direct = kind == LinkKind::kVerbs ? Direct::kVerbs
                        : local                  ? Direct::kNode
                                                 : Direct::kNone;
  if (direct == Direct::kVerbs) {
    ASSERT_OK_AND_ASSIGN(nics_[0], transport::OpenNics("rxe0,rxe2"));
    ASSERT_OK_AND_ASSIGN(nics_[1], transport::OpenNics("rxe1,rxe3"));
  }
  auto control = SocketPair(local);
  auto data = SocketPair(local);
  data_socket_ = data.first.get();
  const auto setup = [&](Fd& own_control, Fd& own_data) {
    return transport::SessionSetup{MessageSocket(std::move(own_control)),
                                   MessageSocket(std::move(own_data)),
                                   local,
                                   "peer",
                                   absl::Seconds(60),
                                   [this](std::string bytes, absl::FunctionRef<void()> confirm) {
                                     notifications_.push_back(std::move(bytes));
                                     confirm();
                                     return absl::OkStatus();
                                   }};
  };
  ASSERT_OK_AND_ASSIGN(
      target_, MakeTarget(setup(control.second, data.second), directory_, {direct, nics_[1]}));
  if (kind == LinkKind::kCrossMemory || GetParam().allocated) {
    // The link is told that the target is another process.
    transport::SessionSetup own = setup(control.first, data.first);
    Message greeting = own.control.Await(Deadline(own.timeout)).value();
    greeting.bytes[8] = '?';
    initiator_ = std::make_unique<transport::Initiator>(std::move(own));
    initiator_->SetDirectLink(transport::NodeLink::Create(greeting, getpid()).value(), true);
  } else {
    ASSERT_OK_AND_ASSIGN(
        initiator_, MakeInitiator(setup(control.first, data.first), {direct, nics_[0], 16, true}));
  }
  ASSERT_TRUE(RunUntil([&] { return initiator_->Ready().value(); }));
}

void TwoEnds::TearDown() {
  if (initiator_ != nullptr) initiator_->Close(absl::CancelledError(""), absl::CancelledError(""));
  initiator_.reset();
  target_.reset();
}

TestBuffer TwoEnds::Make(const char* device, int64_t bytes, bool allocated, bool writable) {
  TestBuffer made{Open(device).value()};
  Device* const gpu = made.device->info().kind == DeviceKind::kCpu ? nullptr : made.device;
  if (!allocated) made.memory = made.device->Allocate(bytes).value();
  made.buffer = (allocated ? transport::Buffer::Allocate(bytes, *made.device, writable)
                           : transport::Buffer::Wrap(made.memory.get(), bytes, gpu, writable))
                    .value();
  kept_.push_back(made);
  made.Write(RandomBytes(bytes));
  return made;
}

TestBuffer TwoEnds::Remote(int64_t bytes, bool writable) {
  return Share(Make(GetParam().remote, bytes, GetParam().allocated, writable));
}

TestBuffer TwoEnds::Share(TestBuffer shared) {
  directory_.Add(shared.buffer);
  shared.remote = initiator_->Attach(shared.buffer->key(), 0);
  EXPECT_TRUE(RunUntil([&] { return shared.remote->answered; }));
  return shared;
}

std::shared_ptr<Outcome> TwoEnds::Start(std::shared_ptr<const transport::Plan> plan) {
  auto outcome = std::make_shared<Outcome>();
  outcome->work = std::make_shared<transport::Work>(std::move(plan));
  outcome->work->finished = [outcome](transport::Work& work) {
    outcome->status = work.status;
    outcome->fetched = work.fetched;
  };
  initiator_->Start(outcome->work);
  return outcome;
}

std::shared_ptr<Outcome> TwoEnds::Move(transport::Op op, TestBuffer& local, TestBuffer& remote,
                                       const std::vector<transport::Piece>& pieces) {
  transport::Plan plan{op, {{local.buffer, remote.remote}}};
  for (const transport::Piece& piece : pieces) {
    plan.parts[0].Add(piece);
    plan.bytes += piece.bytes;
    if (op == transport::Op::kWrite) {
      local.model.copy(&remote.model[piece.remote], piece.bytes, piece.local);
    } else {
      remote.model.copy(&local.model[piece.local], piece.bytes, piece.remote);
    }
  }
  return Start(std::move(plan));
}

std::shared_ptr<Outcome> TwoEnds::Atomic(const TestBuffer& remote, int64_t offset, AtomicOp op,
                                         uint64_t operand, uint64_t expected) {
  return Start({transport::Op::kAtomic,
                {{nullptr, remote.remote, {{0, offset, 8}}}},
                8,
                op,
                operand,
                expected});
}

// The loop sleeps when the sessions say that it may, so a wake-up that they miss is a failure.
bool TwoEnds::RunUntil(absl::FunctionRef<bool()> done, bool with_target) {
  std::vector<transport::Session*> sessions = {initiator_.get()};
  if (with_target) sessions.push_back(target_.get());
  for (const Deadline deadline(absl::Seconds(60)); !done() && !deadline.passed();) {
    transport::Pace pace = transport::Pace::kIdle;
    for (transport::Session* session : sessions) pace = std::max(pace, session->Progress());
    if (pace > transport::Pace::kWaiting || done()) continue;
    std::vector<pollfd> entries;
    for (transport::Session* session : sessions) session->AddPollEntries(entries);
    const bool has_timer = GetParam().kind == LinkKind::kVerbs || !initiator_->failure().ok();
    poll(entries.data(), entries.size(), has_timer ? 50 : deadline.PollMilliseconds());
  }
  return done();
}

absl::Status TwoEnds::Finish(const std::shared_ptr<Outcome>& outcome, bool with_target) {
  RunUntil([&] { return outcome->status.has_value(); }, with_target);
  return outcome->status.value_or(absl::NotFoundError("it has not finished"));
}

}  // namespace mori::testing
