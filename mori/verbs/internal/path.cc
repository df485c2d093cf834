#include "mori/verbs/internal/path.h"

#include <arpa/inet.h>

#include <algorithm>
#include <bit>
#include <tuple>

#include "absl/strings/str_join.h"
#include "mori/base/status.h"

namespace mori {

std::string RdmaGid::ToString() const {
  char text[INET6_ADDRSTRLEN];
  return verbs::IsIpv4(*this) ? inet_ntop(AF_INET, &bytes[12], text, sizeof(text))
                              : inet_ntop(AF_INET6, bytes.data(), text, sizeof(text));
}

namespace verbs {
namespace {

// Only GIDs of one kind reach each other. A smaller kind is better.
auto KindOf(const RdmaGid& gid) {
  const auto& bytes = gid.bytes;
  const bool link_local = IsIpv4(gid) ? bytes[12] == 169 && bytes[13] == 254
                                      : bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80;
  return std::tuple(-static_cast<int>(gid.protocol),
                    link_local && gid.protocol != RdmaProtocol::kInfiniBand, !IsIpv4(gid));
}

// Ranks pairs, the best lowest. The cost does not change when the sides are swapped.
auto CostOf(const GidPair& pair) {
  return std::tuple(KindOf(pair.own), -CommonBits(pair.own, pair.peer),
                    std::min(pair.own.bytes, pair.peer.bytes),
                    std::max(pair.own.bytes, pair.peer.bytes));
}

std::string Listed(const RdmaEndpointHandle& handle) {
  if (handle.gids.empty()) return "none";
  return absl::StrJoin(handle.gids, ", ", [](std::string* text, const RdmaGid& gid) {
    absl::StrAppend(text, gid.ToString(), " (", NameOf(gid.protocol), ")");
  });
}

}  // namespace

const char* NameOf(RdmaProtocol protocol) {
  if (protocol == RdmaProtocol::kInfiniBand) return "InfiniBand";
  return protocol == RdmaProtocol::kRoceV1 ? "RoCE v1" : "RoCE v2";
}

bool IsIpv4(const RdmaGid& gid) {
  constexpr uint8_t kPrefix[] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(kPrefix, std::end(kPrefix), gid.bytes.begin());
}

bool IsRoutable(const RdmaGid& gid) { return !std::get<1>(KindOf(gid)); }

int CommonBits(const RdmaGid& one, const RdmaGid& other) {
  for (int i = 0; i < 16; ++i) {
    const uint8_t different = one.bytes[i] ^ other.bytes[i];
    if (different != 0) return 8 * i + std::countl_zero(different);
  }
  return 128;
}

void SortGids(std::vector<RdmaGid>& gids) {
  std::ranges::sort(gids, {}, [](const RdmaGid& gid) { return std::pair(KindOf(gid), gid.index); });
}

absl::StatusOr<std::optional<GidPair>> ChooseGids(const RdmaEndpointHandle& own,
                                                  const RdmaEndpointHandle& peer) {
  std::optional<GidPair> best;
  for (const RdmaGid& mine : own.gids) {
    for (const RdmaGid& theirs : peer.gids) {
      const GidPair pair{mine, theirs};
      if (KindOf(mine) == KindOf(theirs) && (!best || CostOf(pair) < CostOf(*best))) best = pair;
    }
  }
  if (own.lid != 0 && peer.lid != 0) {
    if (best && CommonBits(best->own, best->peer) < 64)
      return absl::UnimplementedError("the ports are in different InfiniBand subnets");
    if (!own.needs_gids && !peer.needs_gids) return std::nullopt;
  }
  if (best) return best;
  return absl::FailedPreconditionError(absl::StrCat(
      "the ports have no kind of address in common. This one has ", Listed(own),
      ", and the peer's has ", Listed(peer), ". Give both an IPv4 address, or both an IPv6 one"));
}

}  // namespace verbs
}  // namespace mori
