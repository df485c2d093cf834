// A connection's rails: which of them an op takes, and the passive ends of the peer's.
#pragma once

#include <deque>
#include <map>

#include "mori/net/rails/active_rail.h"

namespace mori::net {

// Rails are made when an op first needs them.
class RailSet {
 public:
  struct Choice {
    ActiveRail* rail = nullptr;
    bool is_coming = false;  // without a rail: whether one is on its first attempt to come up
  };

  // Sends the kHello.
  explicit RailSet(RailContext& context);

  absl::Status TakeHello(WireReader& message);
  absl::Status TakeOpen(WireReader& message);

  // The least loaded of the best rails that are up, for memory to which the NICs `own` are nearest
  // and a peer's to which `peer` are. A rail is the better the more of its two NICs are nearest. It
  // starts the rails that would be better still, and waits for their first attempts.
  Choice Choose(NicSet own, NicSet peer);
  // Connection::Ready().
  absl::StatusOr<bool> Ready();
  bool AnyIs(ActiveRail::State state) const;
  // Why no rail is up.
  absl::Status problem() const;

  std::deque<ActiveRail>& active() { return active_; }
  // Returns whether anything has happened.
  bool Poll();
  void Watch(Poller& poller);
  // Shuts the peer's NICs out, until the peer has opened its rails again.
  void ClosePassiveEnds();

 private:
  void AddCrossingRails(NicSet own, NicSet peer);

  RailContext& context_;
  bool has_hello_ = false;
  std::vector<std::string> addresses_;  // of the peer's NICs
  std::deque<ActiveRail> active_;
  std::map<int, std::unique_ptr<Rail>> passive_;  // by number
  bool all_fence_ = true;                         // whether all passive ends so far do
  size_t turn_;                                   // where Choose() starts among equals
};

}  // namespace mori::net
