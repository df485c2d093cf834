// A rank's proxy: a thread that carries its kernels' commands to other nodes, and carries out
// theirs. It knows nothing of what they are for.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "mori/bootstrap/group.h"
#include "mori/channel/network.h"
#include "mori/memory/symmetric_memory.h"
#include "mori/proxy/engine.h"

namespace mori::proxy {

struct Options {
  int lines = 1;                    // how many connections it may have to each peer
  DirectNetwork* direct = nullptr;  // for its kernels to find
};

// Thread-safe.
class Proxy final : public ProxyDriver {
 public:
  // Collective. `group` and what `context` points to must live until Close().
  static absl::StatusOr<std::shared_ptr<Proxy>> Start(Group& group, Device& device,
                                                      const ChannelContext& context,
                                                      const Options& options);
  ~Proxy() override { Close(); }

  // In device memory, and the host's copy of its topology.
  const Network* network() const { return static_cast<const Network*>(tables_.data()); }
  const Topology& topology() const { return topology_; }

  // Lets peers reach `memory` until the result is dropped. Its addresses are not touched after
  // that. If mori has `allocated` it, a NIC may keep its pages for a little longer.
  std::shared_ptr<void> Expose(uint64_t key, std::span<char> memory, bool allocated);

  // Waits until the peers' proxies have all that was posted, or for a second in which nothing
  // moves. Closing a socket could discard some of that.
  void Drain();
  void Close();

  void Push() override;
  bool Help() override;
  void HandBack(bool at_once) override;
  void Nudge() override;
  void Halt() override;

  // To one peer, or to all.
  Traffic traffic(std::optional<int> peer = {});
  int64_t connections();
  // These two take no lock, and are for before Close(); see Engine.
  void NoteEnded(int peer) { engine_->NoteEnded(peer); }
  bool HasLineTo(int peer) const { return engine_->HasLineTo(peer); }
  // For the connections that are made from now on.
  void Interpose(Interposer interposer);

 private:
  // Where the thread is: working, waiting for its links, or leaving them to a rank that helps.
  enum class Posture : uint8_t { kAwake, kAsleep, kParked };

  Proxy(Group& group, const ChannelContext& context, bool helped)
      : group_(group), context_(context), is_helped_(helped) {}

  absl::Status WriteTables(Device& device, int channels, DirectNetwork* direct);
  // Runs `work` on the engine, unless it has halted, and gives up the lock.
  bool Work(std::unique_lock<std::mutex> lock, absl::StatusOr<bool> (Engine::*work)());
  bool Assist(absl::StatusOr<bool> (Engine::*work)());
  void Run();
  void Sleep(Deadline::Clock::duration idle);
  void Wake();

  Group& group_;
  const ChannelContext context_;
  const bool is_helped_;  // a GPU can neither help nor wake it
  std::weak_ptr<Proxy> self_;
  std::shared_ptr<Fabric> fabric_;  // null over TCP
  Memory pinned_;
  SymmetricMemory tables_;
  std::vector<int32_t> topology_table_;
  Topology topology_;
  Fd wake_fd_;
  std::thread thread_;
  std::atomic<bool> halted_ = false;
  std::atomic<bool> was_helped_ = false;
  std::atomic<Posture> posture_ = Posture::kAwake;

  std::mutex mutex_;                // guards the engine
  std::unique_ptr<Engine> engine_;  // null once it is closed
};

}  // namespace mori::proxy
