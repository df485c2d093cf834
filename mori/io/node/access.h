// How this process gets at a buffer of another on its node.
#pragma once

#include "mori/io/session/buffer.h"

namespace mori::io {

class NodeAccess {
 public:
  // What a buffer's owner sends, so that a peer can map it: its segments, its handle, or neither.
  struct Offer {
    std::string bytes;
    std::vector<std::shared_ptr<const Fd>> fds;
  };
  static Offer OfferOf(const Buffer& buffer);
  // Takes the offer of a buffer that has `size` bytes at `address` in its owner.
  static absl::StatusOr<std::shared_ptr<NodeAccess>> Parse(Offer offer, int64_t address,
                                                           int64_t size, bool same_process);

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
  DeviceKind kind_ = DeviceKind::kCpu;
  int ordinal_ = 0;
  SegmentList segments_;
  std::string handle_;
  std::map<Device*, Memory> mappings_;
};

}  // namespace mori::io
