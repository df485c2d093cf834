// The keys by which each side's NICs reach the other's regions. An owner offers them, or is asked.
// It recalls those of a region that is gone, and the peer returns them once its NICs have finished,
// so a late write does not cost a rail.
#pragma once

#include <map>
#include <set>

#include "mori/net/rails/context.h"

namespace mori::net {

// A region that the peer has offered.
struct OfferedRegion {
  RemoteAddress start;
  int64_t bytes = 0;
  bool writable = false;
  int misalignment = 0;  // its address in the peer's memory, modulo 8
  int memory = 0;        // which of the peer's memories it is in: 0 for the host's, or 1 + a GPU's
  // Whether the peer may see a later write before a put, unless a get has followed the put.
  bool needs_flush = false;
  NicSet nearest;
  std::map<int, absl::StatusOr<std::unique_ptr<RemoteKey>>> keys = {};  // by the peer's NIC
};

class Keys {
 public:
  explicit Keys(RailContext& context) : context_(context) {}

  absl::Status Take(Topic topic, WireReader& message);

  // This side's regions.
  void Offer(Region& region) { SendOffer(region, -1, /*answers=*/false); }
  void Recall(const Region& region);
  bool is_recalling() const { return !recalled_.empty(); }
  bool IsRecalling(const Region& region) const;
  // Forgets all recalls if the peer has left one unanswered for too long, and returns whether it
  // has.
  bool GiveUpOnLateRecalls();

  // The peer's regions. Find() gives null unless one has all the bytes.
  std::shared_ptr<const OfferedRegion> Find(RemoteAddress at, int64_t bytes) const;
  // Asks for the region's key for a NIC, or with -1 for the nearest. Returns false, once, when the
  // peer has said that it has no such region.
  bool Ask(RemoteAddress at, int64_t bytes, int nic);
  // The starts of the regions that the peer has recalled, and that await Return().
  std::deque<RemoteAddress>& to_return() { return to_return_; }
  void Return(RemoteAddress start);

 private:
  void SendOffer(Region& region, int nic, bool answers);
  absl::Status TakeOffer(WireReader& message);

  RailContext& context_;
  std::set<RemoteAddress> offered_;
  struct Recalled {
    RemoteAddress start;
    const Region* region;  // only to compare with
    Deadline deadline;
  };
  std::deque<Recalled> recalled_;

  std::map<RemoteAddress, std::shared_ptr<OfferedRegion>> peers_;
  std::optional<RemoteAddress> asked_;
  std::optional<RemoteAddress> denied_;
  std::deque<RemoteAddress> to_return_;
};

}  // namespace mori::net
