// Both sides of a session. The test has the locks of their loops, and says when each side runs.
#pragma once

#include "mori/io/session/initiator.h"
#include "mori/io/session/target.h"
#include "tests/support/matchers.h"
#include "tests/support/soft_network.h"

namespace mori::testing {

struct LinkCase {
  const char* name;
  LinkKind kind;
  const char* local = "cpu";  // a device, or "lazy"
  const char* remote = "cpu";
  bool allocated = false;
  std::optional<SoftNetworkOptions> soft_nics = {};  // in place of Soft-RoCE
  absl::Duration timeout = absl::Seconds(60);
};

// Each test program defines this function, with the links that its machine has.
std::vector<LinkCase> LinkCases();

// Memory on either side, with what it should hold.
struct TestBuffer {
  std::string Read() const;
  void Write(const std::string& bytes);
  bool Intact() const { return Read() == model; }

  Device* device = nullptr;
  Memory memory;
  std::shared_ptr<io::Buffer> buffer;
  std::shared_ptr<io::RemoteBuffer> remote;  // if it is the target's
  std::string model;
};

struct Outcome {
  std::optional<absl::Status> status;
  uint64_t fetched = 0;
  io::WorkPtr work;
};

class TwoEnds : public ::testing::TestWithParam<LinkCase> {
 protected:
  void SetUp() override;
  void TearDown() override;

  TestBuffer Local(int64_t bytes) { return Make(GetParam().local, bytes, false, true); }
  TestBuffer Remote(int64_t bytes, bool writable = true);
  // Makes the buffer the target's, and attaches it.
  TestBuffer Share(TestBuffer shared);

  std::shared_ptr<Outcome> Start(std::shared_ptr<const io::Plan> plan);
  std::shared_ptr<Outcome> Start(io::Plan plan) {
    return Start(std::make_shared<const io::Plan>(std::move(plan)));
  }
  // Starts a write or a read of `pieces`, and applies it to the buffers' models too.
  std::shared_ptr<Outcome> Move(io::Op op, TestBuffer& local, TestBuffer& remote,
                                const std::vector<io::Piece>& pieces);
  std::shared_ptr<Outcome> Atomic(const TestBuffer& remote, int64_t offset, AtomicOp op,
                                  uint64_t operand, uint64_t expected = 0);

  void StepInitiator(int64_t slice = net::kLongSlice) { loops_[0]->Step(slice); }
  void StepTarget() { loops_[1]->Step(net::kLongSlice); }
  // Runs both sides, or only the initiator, for at most a minute.
  bool RunUntil(absl::FunctionRef<bool()> done, bool with_target = true);
  absl::Status Finish(const std::shared_ptr<Outcome>& outcome, bool with_target = true);

  void Lock(bool with_target = true);
  void Unlock(bool with_target = true);

  std::optional<SoftNetwork> network_;
  std::shared_ptr<io::Directory> directory_ = std::make_shared<io::Directory>("secret");
  std::vector<std::string> notifications_;
  std::shared_ptr<io::Target> target_;
  std::shared_ptr<io::Initiator> initiator_;
  int data_socket_ = -1;  // the initiator's

 private:
  TestBuffer Make(const char* device, int64_t bytes, bool allocated, bool writable);

  std::shared_ptr<net::Loop> loops_[2];
  std::atomic<int> running_ = 0;  // sessions
  std::vector<TestBuffer> kept_;  // until the sessions have gone
};

}  // namespace mori::testing
