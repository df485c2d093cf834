// How this process gets at a buffer of another on its node.
#pragma once

#include "mori/io/node/protocol.h"
#include "mori/io/session/buffer.h"

namespace mori::io {

class NodeAccess {
 public:
  // Takes what NodeTarget::OfferOf() has made for a buffer of `size` bytes.
  static absl::StatusOr<std::shared_ptr<NodeAccess>> Parse(
      absl::string_view offer, std::vector<std::shared_ptr<const Fd>> fds, int64_t size,
      bool same_process);

  // Maps the buffer for a GPU's kernels, or for the host if `gpu` is null. Null if it cannot be
  // mapped. One thread at a time can call it, while others use the methods below.
  Memory Map(Device* gpu);
  void Keep(Device* gpu, Memory mapping) { mappings_[gpu] = std::move(mapping); }
  // The mapping that has been kept, or null.
  char* MappedFor(Device* gpu) const {
    const auto found = mappings_.find(gpu);
    return found == mappings_.end() ? nullptr : found->second.get();
  }
  // The buffer's address in the process that owns it.
  char* address() const { return address_; }

 private:
  absl::StatusOr<Memory> TryToMap(Device* gpu) const;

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

}  // namespace mori::io
