// Memory that a NIC can reach: this process's, and a peer's.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace mori {

class Device;
namespace verbs {
class AddressMap;
struct Domain;
struct Registration;
}  // namespace verbs

enum class RdmaAccess : uint8_t {
  kReadWrite = 0,  // peers can read it, write it and do atomics
  kReadOnly = 1,   // no request writes it, so it may be constant
  kLocal = 2,      // only this side's requests reach it
};

struct RdmaRegionOptions {
  RdmaAccess access = RdmaAccess::kReadWrite;
  Device* device = nullptr;  // the device that the memory is on; null is the host
  // For mori's own layers: lets PCIe reorder the writes that come through this registration.
  bool relaxed_ordering = false;
};

enum class RdmaMemoryKind : uint8_t { kHost = 1, kDmaBuf = 2, kPeerMemory = 3 };

// A place in a region. It is valid while the region lives, also after the region has been moved.
template <class Region>
struct RdmaPlace {
  const verbs::AddressMap* map = nullptr;
  int64_t offset = 0;
};

// Part of a layout.
template <class Region>
struct RdmaRun {
  const Region* region = nullptr;
  int64_t offset = 0;
  int64_t bytes = 0;
  int64_t stride = 0;  // from one repeat's start to the next one's
};

// A peer's region. Copies share it.
class RdmaRemoteRegion {
 public:
  static absl::StatusOr<RdmaRemoteRegion> Parse(absl::string_view descriptor);

  // Makes a layout of remote regions, as RdmaMemoryRegion::Layout() does of local ones. The runs'
  // regions are all of one device context of the peer's.
  static absl::StatusOr<RdmaRemoteRegion> Layout(const std::vector<RdmaRun<RdmaRemoteRegion>>& runs,
                                                 int64_t repeats = 1);

  int64_t size() const;
  RdmaPlace<RdmaRemoteRegion> At(int64_t offset) const { return {map_.get(), offset}; }

 private:
  std::shared_ptr<const verbs::AddressMap> map_;
};

// Registered memory, which must outlive the region. Destroying the region deregisters the memory,
// once no layout uses it. A region that is empty, moved from or deregistered has no bytes.
class RdmaMemoryRegion {
 public:
  RdmaMemoryRegion() = default;
  RdmaMemoryRegion(RdmaMemoryRegion&&) = default;
  RdmaMemoryRegion& operator=(RdmaMemoryRegion&&) = default;

  // One region whose bytes are those of `runs` in turn, `repeats` times over. It registers nothing.
  // Its descriptor has the keys of its runs' whole regions.
  //
  //   strided       Layout({{&matrix, column * 4, 4, row_bytes}}, rows)
  //   listed        Layout({{&header, 0, 64}, {&body, 4096, 1000}})
  //   interleaved   Layout({{&keys, 0, 8, 8}, {&values, 0, 24, 24}}, count)
  static absl::StatusOr<RdmaMemoryRegion> Layout(const std::vector<RdmaRun<RdmaMemoryRegion>>& runs,
                                                 int64_t repeats = 1);

  int64_t size() const;
  RdmaMemoryKind kind() const;  // a layout has the kind of its first run
  RdmaPlace<RdmaMemoryRegion> At(int64_t offset) const { return {local_.get(), offset}; }

  // Bytes for a peer's RdmaRemoteRegion::Parse(). They let any connected peer in, so treat them as
  // a secret.
  std::string Descriptor() const;

 private:
  friend struct verbs::Registration;

  std::vector<std::shared_ptr<verbs::Registration>> registrations_;
  bool is_layout_ = false;
  std::shared_ptr<const verbs::AddressMap> local_;
  std::shared_ptr<const verbs::AddressMap> remote_;
};

}  // namespace mori
