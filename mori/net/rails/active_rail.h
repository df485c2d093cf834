// The active end of one rail, which is made again after it has failed.
#pragma once

#include <deque>

#include "mori/net/rails/context.h"

namespace mori::net {

class ActiveRail {
 public:
  enum class State : uint8_t {
    kDown,
    kAsking,   // the peer is to destroy the last passive end, and connect a new one
    kProbing,  // a get tests whether packets get through
    kUp,
  };
  // What the peer has found after it destroyed a passive end.
  struct Fence {
    uint64_t marker;
    bool holds;  // whether nothing more lands from that end
  };

  ActiveRail(RailContext& context, int number, int own_nic, int peer_nic, bool matched)
      : context_(context),
        number_(number),
        own_nic_(own_nic),
        peer_nic_(peer_nic),
        matched_(matched) {}

  int number() const { return number_; }
  int own_nic() const { return own_nic_; }
  int peer_nic() const { return peer_nic_; }
  const std::shared_ptr<Nic>& nic() const { return context_.options.nics[own_nic_]; }
  State state() const { return state_; }
  // Whether the two NICs are each other's counterparts, or have reached each other before.
  bool is_plausible() const { return matched_ || has_been_up_; }
  // Whether its first attempt is still to come or to end.
  bool is_new() const { return problem_.ok(); }
  const absl::Status& problem() const { return problem_; }
  const RemoteKey& markers() const { return *markers_; }

  // Tries to connect if the rail has been down for long enough.
  void Revive();
  // Takes a kOpened, after its number. The requests that had not completed can then be sent again,
  // and Resume() goes on.
  absl::StatusOr<Fence> TakeAnswer(WireReader& message);
  void Resume();

  // How many requests Add() takes now. With the window of bytes full, only short ones should go.
  int room() const { return state_ == State::kUp ? room_ - static_cast<int>(chain_.size()) : 0; }
  int64_t bytes_in_flight() const { return bytes_in_flight_; }
  // Adds a request to the next chain, and returns its number.
  uint64_t Add(const RailRequest& request);
  bool has_chain() const { return !chain_.empty(); }
  void PostChain();
  // Returns whether anything has happened.
  bool Poll();
  uint64_t added() const { return added_; }
  uint64_t completed() const { return completed_; }
  // Destroys the end, so that the NIC lets go of all memory.
  void Close() { rail_.reset(); }

 private:
  static constexpr absl::Duration kFirstPause = absl::Milliseconds(250);

  void Ask();
  void GoDown(absl::Status problem);
  std::string Describe() const;

  RailContext& context_;
  const int number_;
  const int own_nic_;
  const int peer_nic_;
  const bool matched_;

  State state_ = State::kDown;
  bool has_been_up_ = false;
  absl::Status problem_;
  absl::Duration pause_ = kFirstPause;
  Deadline next_try_{absl::ZeroDuration()};  // or the end of a probe
  std::unique_ptr<RemoteKey> markers_;
  absl::Status connected_;  // what came of the last answer
  std::unique_ptr<Rail> rail_;

  std::vector<RailRequest> chain_;
  int room_ = 0;
  uint64_t added_ = 0;
  uint64_t completed_ = 0;
  int64_t bytes_in_flight_ = 0;
  std::deque<std::pair<uint64_t, int64_t>>
      chains_;  // of those posted: the last number, and the bytes
};

}  // namespace mori::net
