// One connection of a verbs link, which is made again after it has failed.
#pragma once

#include "mori/transport/link.h"

namespace mori::transport {

// The pieces of a work that go with one doorbell, all of one part.
struct Chunk {
  WorkPtr work;  // null once it has been abandoned
  Cursor start;
  int64_t bytes = 0;
};

class Rail {
 public:
  enum class State : uint8_t {
    kAsking,   // the target is to destroy the last endpoint, and connect a new one
    kProbing,  // an empty write tests whether packets get through
    kUp,
    kDown,
  };

  Rail(int number, const Nic& nic, int own_nic, int peer_nic, int depth,
       ControlSender send_control);

  // Takes the target's answer to a request for a new endpoint. The chunks of the last endpoint can
  // then be sent again, and move to `lost`.
  absl::Status Answer(const std::string& handle, const std::string& problem,
                      std::deque<Chunk>& lost);
  // Tries to connect again if the rail has been down for long enough.
  void Revive();
  // Moves the chunks that have arrived to `done`. An error is one that another try would not mend.
  absl::Status Collect(std::vector<Chunk>& done);

  // How many pieces a chunk can have now.
  int room() const;
  // Posts the chunk's `requests`, to which it may append one more.
  absl::Status Post(Chunk chunk, std::vector<RdmaRequest>& requests);

  // Destroys the endpoint, so that the NIC lets go of all memory.
  void Close() { endpoint_.reset(); }
  void AddPollEntry(std::vector<pollfd>& entries) const;

  State state() const { return state_; }
  int own_nic() const { return own_nic_; }
  int peer_nic() const { return peer_nic_; }
  int64_t bytes_in_flight() const { return bytes_in_flight_; }
  const absl::Status& problem() const { return problem_; }
  // The chunks in flight. In kAsking, they are those of the endpoint that is gone.
  std::deque<Chunk>& chunks() { return chunks_; }

 private:
  void Ask();
  void GoDown(absl::Status problem);

  int number_;
  const Nic& nic_;
  int own_nic_;
  int peer_nic_;
  int depth_;
  ControlSender send_control_;

  State state_ = State::kDown;
  absl::Status problem_;
  absl::Duration pause_;
  Deadline next_try_{absl::ZeroDuration()};
  std::unique_ptr<char> scratch_ = std::make_unique<char>();
  RdmaMemoryRegion scratch_region_;
  std::optional<RdmaEndpoint> endpoint_;
  std::deque<Chunk> chunks_;
  int64_t bytes_in_flight_ = 0;
};

}  // namespace mori::transport
