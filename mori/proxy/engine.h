// The proxy's work, a step at a time: from its rings to its paths, and from those to memory.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <optional>

#include "mori/channel/context.h"
#include "mori/proxy/fabric.h"
#include "mori/proxy/path.h"
#include "mori/proxy/switchboard.h"

namespace mori::proxy {

// Wraps each new conduit: the put benchmark discards what is sent, and tests delay it.
using Interposer = std::function<std::unique_ptr<Conduit>(std::unique_ptr<Conduit>)>;

// The engine has no thread or lock. Any error from it fails the communicator.
class Engine {
 public:
  // Ring i uses line i % `lines` to each peer. Without a `fabric`, the lines are TCP.
  Engine(const ChannelContext& context, std::span<queue::ProxySlots> slots, int lines,
         Switchboard switchboard, Staging staging, std::shared_ptr<Fabric> fabric);

  // Takes commands from the rings, and sends what it can. Returns whether anything has moved.
  absl::StatusOr<bool> Send();
  // Does what Send() does, and also receives and connects. Returns whether anything has moved.
  absl::StatusOr<bool> Step();
  // Whether a lane may be waiting for something that has happened since the last call.
  bool TakeNews() { return staging_.TakeSignals() | std::exchange(has_news_, false); }

  // Adds the descriptors to watch, for a caller that is about to sleep. It returns whether to wake
  // for a timer too.
  bool AddPollEntries(std::vector<pollfd>& entries, bool sleeps);
  bool has_commands() const;
  bool has_unsent() const;
  // Whether a flush is waiting. The caller must then poll, as no descriptor tells when it can end.
  bool is_flushing() const;

  // Lets peers reach `memory`. `area` is null, or the memory's registration with the fabric.
  void Expose(uint64_t key, std::span<char> memory, const Fabric::Pin& area);
  void Withdraw(uint64_t key);

  // Asks the peers to confirm all that was posted. settled() is true once they have.
  void Confirm();
  bool settled() const;

  // What was sent to `peer`, or without one to all peers.
  Traffic traffic(std::optional<int> peer) const;
  int64_t connections() const { return std::ssize(ends_); }
  // Records that `peer` has ended, which explains why its lines break. Any thread can call it.
  void NoteEnded(int peer) { ended_[peer] = true; }
  // Whether a line to `peer` is connected or being connected, so that more of its bytes may come.
  // Any thread can call it.
  bool HasLineTo(int peer) const { return unbroken_[peer] > 0; }
  void Interpose(Interposer interposer) { interposer_ = std::move(interposer); }

 private:
  struct End {
    Path path;
    Line line;
    bool writable = true;  // as far as is known
    // Why the line is not connected any more, or never will be, and how long its peer has to
    // explain that.
    absl::Status problem = {};
    std::optional<Deadline> grace = {};
  };

  End& EndOf(Line line);
  End& AddEnd(Line line);
  bool TakeCommands(bool all);
  void TakeEvents();
  absl::Status Connect(Path& path, absl::StatusOr<MessageSocket> connection);
  void Break(End& end, const absl::Status& problem);
  absl::Status JudgeUnconnected(End& end) const;
  absl::StatusOr<bool> Flush();

  const ChannelContext context_;
  const int lines_;
  Switchboard switchboard_;
  Staging staging_;
  std::shared_ptr<Fabric> fabric_;
  Interposer interposer_;
  std::vector<RingReader> rings_;
  std::deque<End> ends_;
  std::vector<End*> by_line_;
  std::vector<std::atomic<int>> unbroken_;  // how many lines each peer has
  std::vector<std::atomic<bool>> ended_;
  std::vector<pollfd> entries_;
  bool has_news_ = false;
};

}  // namespace mori::proxy
