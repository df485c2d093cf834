// Where each byte of a logical region is, and under which key. A region that took several
// registrations and a non-contiguous layout are both such a map, on either side.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace mori::verbs {

struct Domain;

// Contiguous memory under one key.
struct MappedRange {
  uint64_t address;
  int64_t bytes;
  uint32_t key;
};

// Contiguous memory, with a key for each chunk. Chunks count from the start of its first page, so
// that none ends inside an aligned word.
struct KeyedRange {
  static constexpr int64_t kPageBytes = 4096;

  int64_t lead() const { return static_cast<int64_t>(address % kPageBytes); }
  int64_t chunks() const { return bytes == 0 ? 0 : (lead() + bytes - 1) / chunk_bytes + 1; }

  uint64_t address = 0;
  int64_t bytes = 0;
  int64_t chunk_bytes = kPageBytes;
  std::vector<uint32_t> keys;
};

// Part of a KeyedRange. In each repeat of the map's runs, it starts `stride` bytes further on.
struct Run {
  int64_t block = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
  int64_t stride = 0;
};

struct Rights {
  bool read = false;
  bool write = false;
};

class AddressMap : public std::enable_shared_from_this<AddressMap> {
 public:
  using Ptr = std::shared_ptr<const AddressMap>;

  // Refuses a run that leaves its block. `domain` is only ever compared, and is null for a peer's
  // map.
  static absl::StatusOr<Ptr> Make(std::vector<KeyedRange> blocks, std::vector<Run> runs,
                                  int64_t repeats, Rights rights, const Domain* domain);
  // Makes a layout over `parts`, each of which maps one whole block. The `block` of each run is an
  // index into `parts`.
  static absl::StatusOr<Ptr> Join(std::span<const AddressMap* const> parts, std::vector<Run> runs,
                                  int64_t repeats);

  std::string Serialize() const;
  static absl::StatusOr<Ptr> Parse(absl::string_view bytes);

  // The longest piece that starts at `offset`, which is below size().
  MappedRange At(int64_t offset) const {
    if (!flat_) return Search(offset);
    return {whole_.address + offset, whole_.bytes - offset, whole_.key};
  }

  // The map's only piece, or null if it has several.
  const MappedRange* flat() const { return flat_ ? &whole_ : nullptr; }

  int64_t size() const { return whole_.bytes; }
  Rights rights() const { return rights_; }
  const Domain* domain() const { return domain_; }

 private:
  MappedRange Search(int64_t offset) const;

  bool flat_ = false;
  Rights rights_;
  MappedRange whole_{};
  const Domain* domain_ = nullptr;
  std::vector<KeyedRange> blocks_;
  std::vector<Run> runs_;
  std::vector<int64_t> ends_;  // where each run ends, within one repeat
  int64_t repeats_ = 1;
};

}  // namespace mori::verbs
