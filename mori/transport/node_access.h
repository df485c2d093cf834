// How this process gets at a buffer of another on its node.
#pragma once

#include "mori/transport/buffer.h"
#include "mori/transport/node_protocol.h"

namespace mori::transport {

class NodeAccess final : public RemoteBuffer::Access {
 public:
  // The access to `remote`, which the first call makes from the buffer's offer.
  static absl::StatusOr<NodeAccess*> Of(RemoteBuffer& remote, bool same_process);

  // Where the buffer is for a GPU's kernels, or for the host if `gpu` is null. Null if it cannot be
  // mapped.
  char* MappedFor(Device* gpu);
  // The buffer's address in the process that owns it.
  char* address() const { return address_; }

 private:
  absl::StatusOr<Memory> Map(Device* gpu) const;

  bool same_process_ = false;
  int64_t size_ = 0;
  char* address_ = nullptr;
  Sharing sharing_ = Sharing::kNone;
  DeviceKind kind_ = DeviceKind::kCpu;
  int ordinal_ = 0;
  SegmentList segments_;
  std::string handle_;
  std::map<Device*, Memory> mappings_;
};

}  // namespace mori::transport
