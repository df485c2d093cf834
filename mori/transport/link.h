// The interface of all links. A link has two ends: the initiator's, which reads and writes, and the
// target's, whose buffers it reaches. No link has a thread or a lock, and none blocks.
#pragma once

#include <poll.h>

#include <deque>

#include "mori/base/message_socket.h"
#include "mori/base/wire.h"
#include "mori/transport/link_kind.h"
#include "mori/transport/work.h"

namespace mori::transport {

// How soon to call Progress() again, from the latest to the soonest.
enum class Pace : uint8_t {
  kIdle,     // when a descriptor is ready
  kWaiting,  // also after some milliseconds, for a timer
  kPolling,  // soon: a GPU is at work, and tells nobody when it ends
  kMoving,   // at once
};

// Sends a message to the other end of a link, over the session's control socket. That end gets it
// in LinkEnd::Take().
using ControlSender = std::function<void(std::string)>;

// The most that one call of Progress() should copy, so that its caller gets back in time.
inline constexpr int64_t kLongSlice = 2 << 20;
inline constexpr int64_t kShortSlice = 64 << 10;

// An error from any method of either end fails the session.
class LinkEnd {
 public:
  virtual ~LinkEnd() = default;

  virtual absl::StatusOr<Pace> Progress(int64_t /*slice*/) { return Pace::kIdle; }
  // Adds the descriptors to watch, for a caller that is about to sleep in poll().
  virtual void AddPollEntries(std::vector<pollfd>& /*entries*/) {}
  virtual absl::Status Take(WireReader& /*message*/) {
    return InvalidArgument("unexpected control message for a link");
  }

  // Counts the signs of progress, which show that the peer is alive.
  uint64_t steps() const { return steps_; }

 protected:
  void Step() { ++steps_; }

 private:
  uint64_t steps_ = 0;
};

class Link : public LinkEnd {
 public:
  // Whether the link can take work yet. An error says why it never will.
  virtual absl::StatusOr<bool> Ready() { return true; }

  // Called when the target has granted the buffer.
  virtual absl::Status NoteGrant(RemoteBuffer& /*remote*/) { return absl::OkStatus(); }
  // How the link would move bytes between the two buffers. kUnimplemented leaves them to the
  // session's stream.
  virtual absl::StatusOr<LinkKind> Reach(Buffer& local, RemoteBuffer& remote) = 0;

  // Queues a work. Works start in order, but may overlap.
  void Start(WorkPtr work);
  // Starts no more of the work, and finishes it as soon as local memory is free, whatever the peer
  // does. The work's status says why.
  void Stop(const WorkPtr& work);
  // Called when the session is ending, after all works have been stopped.
  virtual void Close() {}
  // Called for each buffer that the target says it has taken back.
  virtual void NoteWithdrawal() {}

  bool has_queue() const { return !queue_.empty(); }
  std::vector<WorkPtr> TakeFinished() { return std::exchange(finished_, {}); }

 protected:
  // The oldest work that has pieces left to start, or null.
  WorkPtr Next();
  // Each hold keeps a work from finishing.
  static void Hold(Work& work) { ++work.in_flight; }
  void Release(const WorkPtr& work);
  // Takes the work out of the queue without failing it, so that another link does it.
  void GiveBack(const WorkPtr& work);

 private:
  // Releases those holds on the work that can be released without the peer.
  virtual void Abandon(const WorkPtr& /*work*/) {}
  void Dequeue(const WorkPtr& work);

  std::deque<WorkPtr> queue_;
  std::vector<WorkPtr> finished_;
};

class LinkTarget : public LinkEnd {
 public:
  // What lets the initiator reach a buffer directly, which its end finds in RemoteBuffer::offer.
  struct AccessOffer {
    std::string bytes;
    std::vector<std::shared_ptr<const Fd>> fds;
  };
  virtual AccessOffer Grant(const std::shared_ptr<Buffer>& buffer) = 0;

  // Called after the message that tells the initiator of the withdrawal has been sent.
  virtual void Withdraw(const Buffer& /*buffer*/) {}
  // Called when the session ends, to shut the initiator out.
  virtual void Close() {}

  // Whether the initiator cannot be using what has been withdrawn, even if it has not said so.
  virtual bool Fenced() const = 0;
  // Whether Close() alone makes Fenced() true, with no help from the initiator.
  virtual bool CanForce() const { return true; }
};

}  // namespace mori::transport
