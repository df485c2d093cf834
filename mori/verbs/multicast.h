// Unreliable datagrams to every member of a group, joined through rdma_cm.
#pragma once

#include <string>

#include "mori/verbs/device_context.h"

namespace mori {

struct RdmaMulticastOptions {
  std::string group;  // an IP multicast address, such as 239.1.2.3
  // An IP address of the device. With RoCE, the default is the first active port's own. With
  // InfiniBand, give that of its IPoIB interface.
  std::string local_address;
  int buffers = 256;                            // a message that finds all of them taken is lost
  absl::Duration timeout = absl::Seconds(120);  // the limit on joining, and on each send
};

// Thread-safe. Messages can be lost or reordered, anyone on the network can send or read them, and
// a sender may get its own.
class RdmaMulticastGroup {
 public:
  static absl::StatusOr<RdmaMulticastGroup> Join(const RdmaDeviceContext& context,
                                                 const RdmaMulticastOptions& options);

  RdmaMulticastGroup(RdmaMulticastGroup&&) noexcept;
  RdmaMulticastGroup& operator=(RdmaMulticastGroup&&) noexcept;
  ~RdmaMulticastGroup();

  int max_message_bytes() const;
  uint32_t number() const;  // the `endpoint` that others see in this member's messages

  // Returns when the NIC has sent the message.
  absl::Status Send(absl::string_view message) const;

  // Receives the group's messages, in the same way as RdmaSharedReceiveQueue::Receive().
  absl::StatusOr<int> Receive(RdmaMessageHandler handler, absl::Duration timeout) const;

  // Leaves the group: no more messages come, and none can be sent. The destructor leaves it too.
  void Leave() const;

 private:
  class State;
  explicit RdmaMulticastGroup(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace mori
