// Both sides of a session on one thread, which says when each of them runs.
#pragma once

#include "mori/transport/establish.h"
#include "tests/support/matchers.h"

namespace mori::testing {

struct LinkCase {
  const char* name;
  LinkKind kind;
  const char* local = "cpu";  // a device, or "lazy"
  const char* remote = "cpu";
  bool allocated = false;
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
  std::shared_ptr<transport::Buffer> buffer;
  std::shared_ptr<transport::RemoteBuffer> remote;  // if it is the target's
  std::string model;
};

struct Outcome {
  std::optional<absl::Status> status;
  uint64_t fetched = 0;
  transport::WorkPtr work;
};

class TwoEnds : public ::testing::TestWithParam<LinkCase> {
 protected:
  void SetUp() override;
  void TearDown() override;

  TestBuffer Local(int64_t bytes) { return Make(GetParam().local, bytes, false, true); }
  TestBuffer Remote(int64_t bytes, bool writable = true);
  // Makes the buffer the target's, and attaches it.
  TestBuffer Share(TestBuffer shared);

  std::shared_ptr<Outcome> Start(std::shared_ptr<const transport::Plan> plan);
  std::shared_ptr<Outcome> Start(transport::Plan plan) {
    return Start(std::make_shared<const transport::Plan>(std::move(plan)));
  }
  // Starts a write or a read of `pieces`, and applies it to the buffers' models too.
  std::shared_ptr<Outcome> Move(transport::Op op, TestBuffer& local, TestBuffer& remote,
                                const std::vector<transport::Piece>& pieces);
  std::shared_ptr<Outcome> Atomic(const TestBuffer& remote, int64_t offset, AtomicOp op,
                                  uint64_t operand, uint64_t expected = 0);

  // Runs both sides, or only the initiator, for at most a minute.
  bool RunUntil(absl::FunctionRef<bool()> done, bool with_target = true);
  absl::Status Finish(const std::shared_ptr<Outcome>& outcome, bool with_target = true);

  std::vector<transport::Nic> nics_[2];
  transport::Directory directory_;
  std::vector<std::string> notifications_;
  std::unique_ptr<transport::Target> target_;
  std::unique_ptr<transport::Initiator> initiator_;
  int data_socket_ = -1;  // the initiator's

 private:
  TestBuffer Make(const char* device, int64_t bytes, bool allocated, bool writable);

  std::vector<TestBuffer> kept_;  // until the sessions have gone
};

}  // namespace mori::testing
