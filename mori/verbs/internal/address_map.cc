#include "mori/verbs/internal/address_map.h"

#include <algorithm>

#include "mori/base/format.h"

namespace mori::verbs {
namespace {

constexpr Format kDescriptorFormat{"mori.mr", 1, "region descriptor"};
constexpr int64_t kMaxBytes = int64_t{1} << 60;

absl::Status CheckRun(const Run& run, int64_t block_bytes, int64_t repeats) {
  MORI_RETURN_IF_ERROR(CheckRange("offset", run.offset, 0, block_bytes));
  MORI_RETURN_IF_ERROR(CheckRange("bytes", run.bytes, 0, block_bytes - run.offset));
  if (repeats <= 1) return absl::OkStatus();
  const int64_t room = block_bytes - run.offset - run.bytes;
  return CheckRange(absl::StrCat("for ", repeats, " repeats, stride"), run.stride, 0,
                    room / (repeats - 1));
}

}  // namespace

absl::StatusOr<AddressMap::Ptr> AddressMap::Make(std::vector<KeyedRange> blocks,
                                                 std::vector<Run> runs, int64_t repeats,
                                                 Rights rights, const Domain* domain) {
  MORI_RETURN_IF_ERROR(CheckRange("the number of repeats", repeats, 0, kMaxBytes));
  auto map = std::make_shared<AddressMap>();
  int64_t period = 0;
  for (const Run& run : runs) {
    if (absl::Status status = CheckRun(run, blocks[run.block].bytes, repeats); !status.ok())
      return Annotate(status, absl::StrCat("run ", map->ends_.size()));
    period += run.bytes;
    if (period > kMaxBytes / std::max<int64_t>(repeats, 1))
      return InvalidArgument("the layout has more than ", kMaxBytes, " bytes");
    map->ends_.push_back(period);
  }
  map->rights_ = rights;
  map->domain_ = domain;
  map->blocks_ = std::move(blocks);
  map->runs_ = std::move(runs);
  map->repeats_ = repeats;
  if (const int64_t size = period * repeats; size > 0) {
    map->whole_ = map->Search(0);
    map->flat_ = map->whole_.bytes == size;
    map->whole_.bytes = size;
  }
  return map;
}

absl::StatusOr<AddressMap::Ptr> AddressMap::Join(std::span<const AddressMap* const> parts,
                                                 std::vector<Run> runs, int64_t repeats) {
  if (parts.empty()) return InvalidArgument("a layout needs at least one run");
  std::vector<KeyedRange> blocks;
  Rights rights{true, true};
  for (const AddressMap* part : parts) {
    if (part->runs_.size() != 1 || part->repeats_ != 1 || part->size() != part->blocks_[0].bytes)
      return InvalidArgument("a run is in another layout, but must be in a registered region");
    if (part->domain_ != parts[0]->domain_)
      return InvalidArgument("the runs are in regions of different device contexts");
    blocks.push_back(part->blocks_[0]);
    rights = {rights.read && part->rights_.read, rights.write && part->rights_.write};
  }
  return Make(std::move(blocks), std::move(runs), repeats, rights, parts[0]->domain_);
}

MappedRange AddressMap::Search(int64_t offset) const {
  const int64_t repeat = offset / ends_.back();
  const int64_t within = offset % ends_.back();
  const auto end = std::ranges::upper_bound(ends_, within);
  const Run& run = runs_[end - ends_.begin()];
  const KeyedRange& block = blocks_[run.block];
  const int64_t left = *end - within;
  const int64_t at = run.offset + repeat * run.stride + run.bytes - left;
  const int64_t from_page = block.lead() + at;
  return {block.address + at, std::min(left, block.chunk_bytes - from_page % block.chunk_bytes),
          block.keys[from_page / block.chunk_bytes]};
}

std::string AddressMap::Serialize() const {
  WireWriter writer = kDescriptorFormat.Start();
  writer.Int(rights_.read ? 1 : 0).Int(rights_.write ? 1 : 0).Int(repeats_);
  writer.Int(std::ssize(blocks_));
  for (const KeyedRange& block : blocks_) {
    writer.Int(static_cast<int64_t>(block.address)).Int(block.bytes).Int(block.chunk_bytes);
    for (const uint32_t key : block.keys) writer.Int(key);
  }
  writer.Int(std::ssize(runs_));
  for (const Run& run : runs_) writer.Int(run.block).Int(run.offset).Int(run.bytes).Int(run.stride);
  return writer.Take();
}

absl::StatusOr<AddressMap::Ptr> AddressMap::Parse(absl::string_view bytes) {
  WireReader reader(bytes);
  MORI_RETURN_IF_ERROR(kDescriptorFormat.Expect(reader));
  const Rights rights{reader.Int(0, 1) == 1, reader.Int(0, 1) == 1};
  const auto repeats = reader.Int<int64_t>(0, kMaxBytes);
  // No count may ask for more memory than the bytes could fill.
  int64_t words = std::ssize(bytes) / 8;
  std::vector<KeyedRange> blocks(reader.Int<int64_t>(1, words));
  for (KeyedRange& block : blocks) {
    block.address = static_cast<uint64_t>(reader.Int());
    block.bytes = reader.Int<int64_t>(0, kMaxBytes);
    block.chunk_bytes = reader.Int<int64_t>(KeyedRange::kPageBytes, INT64_MAX);
    words -= block.chunks();
    if (words < 0) return InvalidArgument("the region descriptor is malformed or cut short");
    block.keys.resize(block.chunks());
    for (uint32_t& key : block.keys) key = reader.Int<uint32_t>(0, UINT32_MAX);
  }
  std::vector<Run> runs(reader.Int<int64_t>(1, words));
  for (Run& run : runs)
    run = {reader.Int<int64_t>(0, std::ssize(blocks) - 1), reader.Int(), reader.Int(),
           reader.Int()};
  MORI_RETURN_IF_ERROR(reader.Finish("the region descriptor"));
  absl::StatusOr<Ptr> map = Make(std::move(blocks), std::move(runs), repeats, rights, nullptr);
  if (!map.ok()) return Annotate(map.status(), "the region descriptor is malformed");
  return map;
}

}  // namespace mori::verbs
