// One communicator's part in its runtime's loop: it turns the commands in its rings into ops, and
// tells the lanes when those are done.
#pragma once

#include <atomic>
#include <deque>

#include "mori/base/status.h"
#include "mori/channel/context.h"
#include "mori/proxy/exposed_memory.h"
#include "mori/proxy/sent.h"

namespace mori::proxy {

// Where a rank's memory is on the network.
struct RankAddress {
  std::shared_ptr<RemoteRuntime> runtime;
  uint32_t key = 0;  // of its regions there
};

// It belongs to the runtime's loop, but for the methods that say otherwise.
class Engine final : public Runtime::Client {
 public:
  // Every rank exposes 8 bytes at this address, which no symmetric memory has.
  static constexpr uint64_t kProbeAddress = uint64_t{1} << 62;

  struct Options {
    ChannelContext context;
    std::span<queue::ProxySlots> slots;
    int connections;  // ring i uses connection i % `connections` to each peer
    std::vector<RankAddress> ranks;
    std::string secret;
    absl::Duration patience;  // with a lack of descriptors
    // The ranks to wake when a word has landed or a command is done. A GPU's need no waking.
    std::vector<int> sleepers;
  };

  Engine(Runtime& runtime, Options options);

  bool Post() override;
  void TakeRefusal(const SharedConnection& from, const net::Refusal& refusal) override;
  net::Pace Complete(bool has_moved) override;
  bool has_work() const override;
  // Posts, and sends what it can without receiving.
  void Push();
  bool has_unsent() const;

  // Lets peers reach a region, and gives their NICs its keys.
  void Expose(const KeptRegion& kept);
  ExposedMemory& memory() { return memory_; }

  // Brings up the connections to `peer` and their rails, which Settle() waits for.
  void Probe(int peer);
  // Makes Settle() also wait until the answers to the peers' ops have left.
  void FlushAnswers();
  // Asks the peers to confirm all that was posted, and returns whether they have.
  bool Settle();

  // Stops for good. No connection touches the rank's memory any more, but for what a NIC has.
  void Halt();
  // Halts, and lets go of the connections.
  void Close();
  bool halted() const { return halted_; }
  // Halts, and sets `stop`, so that the communicator asks for failure().
  void Fail(const RankError& error);

  // What was sent to `peer`, or without one to all peers.
  net::Traffic traffic(std::optional<int> peer) const;
  Sent CountSent() const;
  // Whether a ring has a command that is still to be posted.
  bool has_commands() const;
  // A number that changes while this communicator's ops complete.
  uint64_t CountCompleted() const;

  // Any thread can call these.
  const RankError* failure() const { return has_failed_ ? &failure_ : nullptr; }
  int64_t CountConnections() const;
  // Records that `peer` has ended, which explains why its connections break.
  void NoteEnded(int peer) { ended_[peer] = true; }
  // Whether a connection to `peer` is there or being made, so that more of its bytes may come.
  bool IsConnectedTo(int peer) const { return options_.ranks[peer].runtime->unbroken > 0; }

 private:
  // A command that is done once its connection has completed an op.
  struct Hold {
    enum class Kind : uint8_t { kWrite, kRead, kAnswer };

    uint64_t op;
    Ticket ticket;  // without a ring for the engine's own ops
    Kind kind;
  };
  // The last kQuiet or kFlush on a connection, and whether a write has been posted since.
  struct Barrier {
    uint64_t op = 0;
    bool is_due = false;
  };
  // This communicator's use of one connection.
  struct Route {
    // Null once nothing can be posted.
    net::Connection* connection() const {
      return problem.ok() ? shared->connection.get() : nullptr;
    }
    bool is_full() const { return connection() != nullptr && connection()->full(); }

    int peer;
    int index;
    uint32_t key;  // of the peer's regions
    std::shared_ptr<SharedConnection> shared;
    net::Traffic before;  // the connection's, when the route was made
    SentCounts sent = {};
    std::deque<Hold> holds = {};
    Barrier quiet = {};
    Barrier flush = {};
    // Why no op of the route completes any more, and how long its peer has to explain that.
    absl::Status problem = {};
    std::optional<Deadline> grace = {};
  };

  Route& AddRoute(int peer, int index);
  Route& RouteTo(int peer, int index);
  bool PostFrom(RingReader& ring, int index);
  bool PostCommand(RingReader& ring, queue::ProxyHeader header, Route& route);
  bool PostTransfer(RingReader& ring, queue::ProxyHeader header, Route& route, net::Op& op);
  uint64_t PostInline(RingReader& ring, queue::ProxyHeader first, Route& route, uint64_t most);
  void Aim(net::Op& op, const Route& route, uint64_t address) const;
  net::Op OpFor(const Route& route, uint64_t address) const;
  void PostWord(Route& route, net::Op op);
  static uint64_t Send(Route& route, const net::Op& op);
  static void AddHold(Route& route, Hold hold);
  void PostBarrier(Route& route, net::OpCode code, Ticket ticket);
  static void Release(Route& route, uint64_t completed);
  void GiveUp(Route& route, const absl::Status& problem);
  // Returns whether the route needs a timer.
  bool Judge(Route& route);
  void Publish();

  Runtime& runtime_;
  const Options options_;
  const uint32_t key_;
  std::vector<RingReader> rings_;
  ExposedMemory memory_{runtime_, rings_};
  std::deque<Route> routes_;
  std::vector<Route*> route_table_;
  uint64_t probed_ = 0;
  bool has_news_ = false;
  bool halted_ = false;
  std::optional<Deadline> shortage_;
  std::vector<std::atomic<bool>> ended_;
  RankError failure_;  // written before `has_failed_` is set
  std::atomic<bool> has_failed_ = false;
};

}  // namespace mori::proxy
