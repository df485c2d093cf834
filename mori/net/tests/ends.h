// The two ends of a connection, each with a loop of its own.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "mori/net/connection.h"
#include "tests/support/matchers.h"

namespace mori::testing {

using SocketWrapper = std::function<std::unique_ptr<net::Socket>(Fd)>;

// A GPU whose memory the host can look at, or null under a sanitizer.
Device* PlayedGpu();

// Random bytes, and their region.
struct TestMemory {
  char* data() const { return region->data(); }
  net::RemoteAddress At(int64_t offset) const { return region->start() + offset; }
  std::string Bytes(int64_t offset, int64_t bytes) const {
    return {data() + offset, data() + offset + bytes};
  }
  uint64_t Word(int64_t offset) const;
  // A put or a get between these bytes and `remote`.
  net::Op Move(net::OpCode code, int64_t offset, net::RemoteAddress remote, int64_t bytes) const {
    return {.code = code,
            .remote = remote,
            .local = data() + offset,
            .bytes = bytes,
            .gpu = region->gpu(),
            .region = region.get()};
  }

  std::vector<uint64_t> words;
  std::shared_ptr<net::Region> region;
};

inline net::Op StoreOf(net::RemoteAddress word, uint64_t value, bool is_flag = false) {
  return {.code = net::OpCode::kStore,
          .is_flag = is_flag,
          .remote = word,
          .bytes = 8,
          .operand = value};
}
inline net::Op AddOf(net::RemoteAddress word, uint64_t value) {
  return {.code = net::OpCode::kAtomic,
          .atomic = AtomicOp::kAdd,
          .remote = word,
          .bytes = 8,
          .operand = value};
}

// Its methods take the loop's lock.
class End final : public net::Task {
 public:
  explicit End(net::ConnectionOptions options, std::shared_ptr<net::Loop> loop = nullptr);
  ~End() override;

  // Makes memory that the peer can reach.
  TestMemory& NewMemory(int64_t bytes, Device* gpu = nullptr,
                        RdmaAccess access = RdmaAccess::kReadWrite);
  // Ends all access to it, as an owner does before it frees memory.
  void Withdraw(TestMemory& memory);

  // Posts an op of any length, once the connection has room.
  void Post(net::Op op);
  // Waits until all ops are complete.
  absl::Status Complete();
  // Waits until all ops have taken effect.
  absl::Status Quiet();
  std::vector<net::Refusal> TakeRefusals();
  net::Traffic traffic();
  absl::Status AwaitFailure();

  net::Loop& loop() const { return *loop_; }
  // Only with the loop's lock.
  net::Connection& connection() const { return *connection_; }

 private:
  void Watch(net::Poller& poller) override;
  net::Pace Progress(int64_t slice) override;
  absl::Status Await(absl::FunctionRef<bool()> done);

  const std::shared_ptr<net::Loop> loop_;
  std::deque<TestMemory> memories_;
  net::RegionTable regions_;
  std::unique_ptr<net::Connection> connection_;
  std::vector<net::Refusal> refusals_;
  absl::Status status_;
};

// Two sockets that are joined over loopback TCP.
std::pair<Fd, Fd> JoinedSockets();
void Join(End& one, End& other, const SocketWrapper& wrap = {});

}  // namespace mori::testing
