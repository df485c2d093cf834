// One rank's part in bringing every rank's messages to all, over the channels of an Overlay.
//
// A rank takes a neighbour's messages, and word of its end, only from their own channel. All others
// come by flooding: a rank passes each record on to all of its relays the first time that it sees
// it, and before it acts on it. So no message depends on any one rank, and word of a rank's end or
// of an error never overtakes what led to it.
//
// When ranks leave, each keeps channels to the next ones in the ring that are still there, so those
// that are left stay connected. A new relay first gets the latest records of every rank.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "mori/base/deadline.h"
#include "mori/bootstrap/overlay.h"
#include "mori/bootstrap/payload.h"

namespace mori {

struct Delivery {
  // Nothing more comes from a rank once it has closed, or has ended without closing.
  enum class Kind : uint8_t { kMessage, kNotice, kAlarm, kClosed, kEnded };

  Kind kind;
  int from;
  Payload payload = {};
  absl::Status problem = {};  // with kEnded, if the channel broke over a malformed message
};

// Not thread-safe.
class Relay {
 public:
  class Channels {
   public:
    virtual ~Channels() = default;
    // Returns false, and sends nothing, if a `droppable` payload would have to queue.
    virtual bool Send(int peer, const Payload& payload, bool droppable) = 0;
    // Begins to open a channel to a rank that is no neighbour. OnOpened() or OnClosed() follows.
    virtual void Open(int peer) = 0;
  };

  // How many of the next ranks in the ring a rank keeps as relays, and how many it tries at once.
  static constexpr int kSuccessors = 2;
  static constexpr int kMostAttempts = 16;

  Relay(const Overlay& overlay, int rank, Channels& channels);

  // Sends to all other ranks, in order.
  void Broadcast(const Payload& payload);
  // Sends to one rank of this node.
  void SendOnNode(int to, absl::string_view bytes);
  // Sends to all other ranks something that may be lost, and that the next notice replaces.
  void Notify(absl::string_view bytes);
  // Others' notices wait for this call, so that many of them share a message.
  void PassNoticesOn();
  // Sends to all other ranks, unless an alarm has come or gone already. A rank gets only one.
  void Alarm(absl::string_view bytes);
  // Tells all other ranks that this one has closed.
  void Leave();

  // What happens to the channels. Flush() must follow before any of the calls above.
  void OnOpened(int peer);
  void OnMessage(int peer, const Payload& payload);
  void OnClosed(int peer, const absl::Status& why);
  // To be called many times a second.
  void MendRing();
  // Passes on what has come, and then returns it. Others' records wait while a channel is filling
  // up, so that this rank's own have room even if the peer reads them after this process has ended.
  std::vector<Delivery> Flush();

 private:
  // NOLINTNEXTLINE(performance-enum-size): a Header has no padding.
  enum class Type : uint16_t { kMessage, kOnNode, kNotice, kAlarm, kClosed, kEnded, kBeMyRelay };
  // Precedes the bytes of each record. A channel's message is one or more records.
  struct Header {
    Type type;
    uint16_t origin;
    uint32_t size = 0;
    uint64_t number = 0;  // among the origin's messages, or among its notices
  };
  enum class Link : uint8_t { kNone, kOpening, kRefused, kOpen, kBroken };
  struct Peer {
    bool is_neighbour = false;
    bool is_relay = false;
    Link link = Link::kNone;
    std::optional<Deadline> due;  // when kOpening becomes slow, or kRefused means that it has ended
    std::optional<Type> gone;     // kClosed or kEnded, as any rank has reported it
    bool has_left = false;        // whether this rank has been told so by a Delivery
    uint64_t messages = 0;
    uint64_t notices = 0;
    std::vector<std::string> latest;  // its last messages' records, oldest first
    std::list<std::string> backlog;   // batches of others' records that it is yet to be sent
  };
  // A record that is yet to be passed on.
  struct Pending {
    int from;
    int origin;
    std::string record;
    bool to_all = false;  // to all channels, and not only to relays
  };

  static std::string Record(Type type, int origin, uint64_t number = 0,
                            absl::string_view bytes = {});
  void Remember(Peer& origin, absl::string_view record) const;
  void SendOwn(const Payload& payload, bool droppable);
  void Take(int from, const Header& header, absl::string_view record, const Payload& carrier);
  void MarkGone(int from, int rank, Type how);
  void DeliverLeaving(int rank, Type how, const absl::Status& problem = {});
  void MakeRelay(int peer);
  void AddToBatches(const std::vector<Pending>& records, int peer,
                    std::list<std::string>& batches) const;
  void SendBacklog(int peer, bool now);

  const Overlay& overlay_;
  const int rank_;
  Channels& channels_;
  std::vector<Peer> peers_;  // with this rank
  std::vector<int> open_;    // the peers whose link is kOpen
  std::string alarm_;        // its record
  std::vector<Pending> pending_;
  std::vector<Pending> pending_notices_;
  std::vector<Delivery> deliveries_;
};

}  // namespace mori
