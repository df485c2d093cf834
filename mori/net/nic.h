// What a transport for RDMA implements: a NIC, and a rail from it to one NIC of a peer. A rail only
// puts and gets. Nearness, striping, the order of signals and failover are in rails/, above it.
#pragma once

#include <bitset>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/settings.h"
#include "mori/net/poller.h"
#include "mori/verbs/memory_region.h"

namespace mori::net {

// Memory that one NIC can reach. Once this is destroyed, the NIC reaches it no more.
class Registration {
 public:
  virtual ~Registration() = default;

  // What a peer passes to Nic::ParseKey().
  virtual std::string Key() const = 0;
};

// A peer's Registration.
class RemoteKey {
 public:
  virtual ~RemoteKey() = default;
};

// A put or a get between two registrations, of at least one byte. The rail reads the request, and
// its remote key, only during Post().
struct RailRequest {
  bool reads = false;
  bool is_word = false;  // a put of an aligned word, which must arrive whole
  const Registration* local = nullptr;
  int64_t local_offset = 0;
  const char* host_bytes = nullptr;  // for a short put, the same bytes, which can be sent inline
  const RemoteKey* remote = nullptr;
  int64_t remote_offset = 0;
  int64_t bytes = 0;
};

// One end of a reliable connection between two NICs. The active end posts, and the passive end is
// written and read. A rail has no thread, and its calls do not wait for the peer. Once it is
// destroyed, the NIC lets go of all its requests' memory.
class Rail {
 public:
  virtual ~Rail() = default;

  virtual std::string Handle() const = 0;
  virtual absl::Status Connect(absl::string_view peer_handle) = 0;
  // Whether nothing of this rail's lands any more once its passive end has been destroyed.
  virtual bool fences() const { return true; }

  // How many requests Post() takes now. With none under way, it is at least kLeastDepth.
  virtual int room() const = 0;
  static constexpr int kLeastDepth = 8;
  // Starts the requests as one chain. Any failure shows in Poll().
  virtual void Post(std::span<const RailRequest> requests) = 0;
  // Adds the number of requests that have completed to `completed`, counting each only once all
  // before it have too. After an error, the rail is of no more use.
  virtual absl::Status Poll(uint64_t& completed) = 0;
  // For a transport whose passive end must be polled: tells a sleeping loop when to do that.
  virtual void Watch(Poller& /*poller*/) {}
};

struct NicInfo {
  std::string name;
  Transport transport = Transport::kVerbs;
  std::string details = {};  // for the log
  // Whether a rail's requests take effect in order. If not, a put completes only once its bytes are
  // in the peer's memory. If so, it may complete earlier, but a later get waits for it.
  bool ordered = true;
  bool polls_passive_ends = false;  // whether a passive end needs Poll() to make progress
  bool keeps_words_whole = true;    // if not, stores take the socket
  std::vector<int> near_cores = {};
};

struct RailOptions {
  bool passive = false;
  int depth = 256;
  bool must_fence = false;  // whether Rail::fences() is required
};

// One port. Thread-safe. What it has made can outlive it.
class Nic {
 public:
  explicit Nic(NicInfo info) : info_(std::move(info)) {}
  virtual ~Nic() = default;

  const NicInfo& info() const { return info_; }
  // How far the NIC is from a GPU's memory, or without one from the host's. Lower is better.
  virtual int DistanceFrom(Device* gpu) = 0;
  // What a peer passes to DistanceTo().
  virtual std::string Address() const = 0;
  // How far a peer's NIC is, judged by its address, or nothing if it cannot be reached.
  virtual std::optional<int> DistanceTo(absl::string_view address) const = 0;

  virtual absl::StatusOr<std::unique_ptr<Registration>> Register(std::span<char> memory,
                                                                 Device* gpu,
                                                                 RdmaAccess access) = 0;
  // Takes a peer's key for a region of `bytes`. It serves the rails of any NIC of this transport.
  virtual absl::StatusOr<std::unique_ptr<RemoteKey>> ParseKey(absl::string_view key,
                                                              int64_t bytes) const = 0;
  virtual absl::StatusOr<std::unique_ptr<Rail>> NewRail(const RailOptions& options) = 0;

 private:
  const NicInfo info_;
};

inline constexpr int kMaxNics = 64;
using Nics = std::vector<std::shared_ptr<Nic>>;  // all of one transport
using NicSet = std::bitset<kMaxNics>;            // by index in a Nics

// Those of `nics` that are nearest to a GPU's memory, or without one to the host's.
NicSet Nearest(const Nics& nics, Device* gpu);

// Opens the active ports that the settings allow, but takes those that are `known` as they are.
// With MORI_TRANSPORT=auto those are libfabric's on a machine with EFA or Slingshot, and otherwise
// verbs'. If there is none, the error says why.
absl::StatusOr<Nics> OpenNics(const Settings& settings, const Nics& known = {});

absl::string_view TransportName(Transport transport);

}  // namespace mori::net
