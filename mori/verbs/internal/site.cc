#include "mori/verbs/internal/site.h"

#include <endian.h>

#include <algorithm>

#include "absl/strings/match.h"

namespace mori::verbs {
namespace {

// Seven tries of 4.096 us << 16 give up on a silent peer after about 2 s.
constexpr int kDefaultAckTimeout = 16;
constexpr int kDefaultRetries = 6;
constexpr uint32_t kSoftRoceVendor = 0xffffff;
// The top bit of a P_Key says whether the port is a full member. The rest names the partition.
constexpr int kFullMember = 0x8000;

bool KeepOnlyGid(int index, bool also_foreign, RdmaPortInfo& port) {
  std::vector<RdmaGid> gids = port.gids;
  if (also_foreign) gids.insert(gids.end(), port.foreign_gids.begin(), port.foreign_gids.end());
  const auto found = std::ranges::find(gids, index, &RdmaGid::index);
  if (found == gids.end()) return false;
  port.gids = {*found};
  port.needs_gids = true;
  return true;
}

}  // namespace

absl::Status NarrowGids(const Domain& domain, std::optional<int> chosen,
                        const RdmaSettings& settings, RdmaPortInfo& port) {
  const std::string lack =
      absl::StrCat(domain.info.name, " has no such GID; `mori info` lists them");
  if (chosen) {
    if (KeepOnlyGid(*chosen, /*also_foreign=*/true, port)) return absl::OkStatus();
    return InvalidArgument("gid_index is ", *chosen, ", but ", lack);
  }
  // NCCL's index is for RoCE alone, and is often set for a whole cluster and not for this
  // container.
  const bool from_nccl = absl::StartsWith(settings.gid_variable, "NCCL_");
  if (!settings.gid_index || (from_nccl && !port.ethernet) ||
      KeepOnlyGid(*settings.gid_index, /*also_foreign=*/!from_nccl, port))
    return absl::OkStatus();
  return RefuseVariable(settings.gid_variable, lack);
}

absl::StatusOr<uint16_t> PartitionIndex(const Domain& domain, std::optional<int> chosen,
                                        const RdmaSettings& settings, int port) {
  if (chosen) return *chosen;
  ibv_context* const context = domain.context.get();
  if (settings.partition_key) {
    for (const int key :
         {*settings.partition_key | kFullMember, *settings.partition_key & ~kFullMember}) {
      const int index = domain.library.get_pkey_index(context, port, htobe16(key));
      if (index >= 0) return index;
    }
  } else if (settings.partition_index.value_or(0) != 0) {
    __be16 key = 0;
    if (domain.library.query_pkey(context, port, *settings.partition_index, &key) == 0 &&
        (be16toh(key) & ~kFullMember) != 0)
      return *settings.partition_index;
  } else {
    return 0;
  }
  MORI_RETURN_IF_ERROR(RefuseVariable(
      settings.partition_variable,
      absl::StrCat("port ", port, " of ", domain.info.name, " is in no such partition")));
  return 0;
}

uint8_t AckTimeout(const RdmaSettings& settings) {
  return settings.ack_timeout.value_or(kDefaultAckTimeout);
}

uint8_t Retries(const Domain& domain, const RdmaSettings& settings) {
  // To Soft-RoCE, seven retries mean for ever.
  return std::min(settings.retries.value_or(kDefaultRetries),
                  domain.info.vendor == kSoftRoceVendor ? 6 : 7);
}

}  // namespace mori::verbs
