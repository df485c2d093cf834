// A rank's proxy, which carries its kernels' commands to other nodes, and lets theirs reach its
// memory. It knows nothing of what they are for.
#pragma once

#include "mori/base/mutex.h"
#include "mori/bootstrap/group.h"
#include "mori/channel/network.h"
#include "mori/memory/symmetric_memory.h"
#include "mori/proxy/engine.h"

namespace mori::proxy {

struct Options {
  int connections = 1;              // how many it may use to each peer
  DirectNetwork* direct = nullptr;  // where kernels find the direct queues
  std::shared_ptr<const Hooks> hooks = nullptr;
  std::string node = {};  // the rank's node id and island
};

// Sets an Engine up in the rank's runtime, and lets a CPU rank take the loop's turns. Thread-safe.
class Proxy final : public ProxyDriver {
 public:
  // Collective. `group` and what `context` points to must live until Close().
  static absl::StatusOr<std::shared_ptr<Proxy>> Start(Group& group, Device& device,
                                                      const ChannelContext& context,
                                                      const Options& options);
  ~Proxy() override { Close(); }

  // The table by which kernels find the proxy, in device memory.
  const Network* network() const { return static_cast<const Network*>(tables_.data()); }
  // The host's copy of the network's topology.
  const Topology& topology() const { return topology_; }
  // That of the rank's NICs, or TCP if it has none.
  Transport transport() const { return transport_; }
  // Null after Close().
  std::shared_ptr<Runtime> runtime() const;

  // Lets peers reach `memory` at `address` until the result is dropped. If mori has allocated it,
  // `owner` keeps it, for as long as commands or NICs need it. If not, it is not touched after the
  // drop.
  std::shared_ptr<void> Expose(uint64_t address, std::span<char> memory,
                               std::shared_ptr<void> owner);
  // ExposedMemory::NoteOnlyFlags().
  void NoteOnlyFlags(uint64_t address);

  // Waits until the peers have all that was posted, or for a while in which nothing moves. Closing
  // a socket could discard some of that.
  void Drain();
  void Close();

  void Push() override;
  bool Help() override;
  void HandBack(bool at_once) override;
  void Nudge() override;
  void Halt() override;

  // What the rank has sent since the start. It first waits for the commands in the rings to be
  // posted, so that it has all of the kernels that have ended.
  Sent CountSent() const;

  // These are the Engine's.
  net::Traffic traffic(std::optional<int> peer = {}) const;
  int64_t connections() const { return engine_->CountConnections(); }
  const RankError* failure() const { return engine_->failure(); }
  void NoteEnded(int peer) { engine_->NoteEnded(peer); }
  bool IsConnectedTo(int peer) const { return engine_->IsConnectedTo(peer); }

 private:
  struct Introduction;

  Proxy(Group& group, Transport asked_for) : group_(group), asked_for_(asked_for) {}

  // The steps of Start().
  void Join(const std::shared_ptr<Runtime>& runtime);
  absl::Status WriteTables(Device& device, int ring_count, DirectNetwork* direct);
  void LogNics(std::span<const Introduction> all, Device& device) const;
  absl::Status StartEngine(Device& device, const ChannelContext& context, const Options& options,
                           std::span<const Introduction> all);
  absl::Status ReachGateways(std::span<const Introduction> all);

  void Withdraw(const net::Region& region, bool is_users);

  Group& group_;
  const Transport asked_for_;
  Transport transport_ = Transport::kTcp;
  uint32_t key_ = 0;
  std::shared_ptr<const net::Loop::Presence> presence_;
  std::weak_ptr<Proxy> self_;
  Memory pinned_;
  SymmetricMemory tables_;
  std::vector<int32_t> topology_table_;
  Topology topology_;
  std::unique_ptr<Engine> engine_;
  std::shared_ptr<void> probe_;

  mutable Mutex mutex_;
  std::shared_ptr<Runtime> runtime_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori::proxy
