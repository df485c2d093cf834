// The transfer engine: reads and writes between programs that come and go. docs/transfers.md is the
// guide.
#pragma once

#include <vector>

#include "mori/base/counters.h"
#include "mori/io/link_kind.h"
#include "mori/io/options.h"
#include "mori/io/region.h"
#include "mori/io/transfer.h"

namespace mori {

namespace io {
class Initiator;
class StagedPlan;
struct Plan;
}  // namespace io

enum class Direction : uint8_t { kWrite = 1, kRead = 2 };

// Pieces between one pair of regions, in bytes.
struct Pieces {
  const LocalRegion* local = nullptr;
  const RemoteRegion* remote = nullptr;
  std::span<const int64_t> local_offsets;
  std::span<const int64_t> remote_offsets;
  std::span<const int64_t> sizes;  // a size for each piece, or one size for all
};

struct PostOptions {
  // A notification, which reaches the peer once, after all of the bytes are in place. The transfer
  // succeeds only when the peer has it, and fails with kResourceExhausted if the peer has left too
  // many unread.
  std::optional<std::string> notify;
  // The transfer starts after what is on this stream now, or after this CUevent or hipEvent_t,
  // which must stay as it is until the transfer ends. Both are of `device`, by default the first
  // GPU that a local region is on.
  std::optional<void*> after_stream;
  void* after_event = nullptr;
  Device* device = nullptr;
};

// Checked and merged pieces, which can be posted any number of times, also at once. Thread-safe.
class Batch {
 public:
  // A peer that is lost or a region that is gone fails the transfer, and not this call.
  absl::StatusOr<Transfer> Post(const PostOptions& options = {}) const;
  int64_t bytes() const;
  int64_t pieces() const;  // after merging

 private:
  friend class Agent;
  Batch() = default;

  std::shared_ptr<io::Initiator> session_;
  std::shared_ptr<const io::Plan> plan_;
  std::shared_ptr<const io::StagedPlan> staged_;  // if not null, runs in place of `plan_`
  std::vector<std::shared_ptr<const io::Attachment>> attachments_;
};

struct Notification {
  std::string peer;
  std::string message;
};

struct LostPeer {
  std::string peer;
  absl::Status reason;
};

// Thread-safe. An error about a peer starts with its name.
class Agent {
 public:
  // Peers know the agent by `name`, so give each agent its own.
  static absl::StatusOr<Agent> Create(const std::string& name, const AgentOptions& options = {});

  Agent(Agent&&) = default;
  Agent& operator=(Agent other) noexcept;
  ~Agent();

  const std::string& name() const;
  std::string address() const;       // where peers reach it
  const std::string& token() const;  // for a peer's Connect(); no descriptor or message has it

  // The memory must stay until the region is deregistered.
  absl::StatusOr<LocalRegion> Register(void* data, int64_t bytes,
                                       const RegionOptions& options = {}) const;
  // Zeroed memory that the region owns. On the host, peers of this node copy it fastest.
  absl::StatusOr<LocalRegion> Allocate(int64_t bytes, const RegionOptions& options = {}) const;

  // Connects to the descriptor's agent, unless it is connected.
  absl::StatusOr<RemoteRegion> Attach(absl::string_view descriptor) const;
  // Connects to the agent at `address`, for notifications, and gives its name. This user's agents
  // on this node need no token. For others, the default token is the one that this agent was given.
  absl::StatusOr<std::string> Connect(absl::string_view address,
                                      const std::string& token = "") const;

  // The link that a transfer between the two regions takes now. A batch with a part that needs a
  // socket goes by the socket as a whole.
  absl::StatusOr<LinkKind> LinkBetween(const LocalRegion& local, const RemoteRegion& remote) const;

  // Checks and merges `parts` into a batch. The remote regions must all be of one peer. Pieces move
  // in any order, and so do transfers. Within one process, a batch that overwrites its own sources
  // reads them first.
  absl::StatusOr<Batch> Prepare(Direction direction, std::span<const Pieces> parts) const;
  absl::StatusOr<Transfer> Write(const Pieces& pieces, const PostOptions& options = {}) const;
  absl::StatusOr<Transfer> Read(const Pieces& pieces, const PostOptions& options = {}) const;

  // Sends a notification of up to 1 MiB to a peer that either side has connected to. It returns
  // when the peer has it, and fails as a transfer with a notification does.
  absl::Status Notify(absl::string_view peer, absl::string_view message) const;

  // Takes all notifications that have come. It waits for the first, and gives none after `timeout`.
  absl::StatusOr<std::vector<Notification>> Notifications(absl::Duration timeout) const;
  // Takes all reports of peers that were lost or have closed. It waits for the first, and gives
  // none after `timeout`. Nothing more of a reported peer lands here.
  absl::StatusOr<std::vector<LostPeer>> LostPeers(absl::Duration timeout) const;

  // Once it has succeeded, no agent of that name reads or writes this one's memory, over any link,
  // until it attaches a descriptor that was made after this call. It can time out as
  // LocalRegion::Deregister() can.
  absl::Status Revoke(absl::string_view peer) const;

  // The counters of this agent's transfers with a connected peer, since that connection was made.
  absl::StatusOr<PeerCounters> Counters(absl::string_view peer) const;

  // Fails all transfers, and ends all access to its regions. Destroying the agent closes it once
  // its transfers have ended.
  absl::Status Close() const;

 private:
  explicit Agent(std::shared_ptr<io::AgentState> state) : state_(std::move(state)) {}
  absl::StatusOr<Transfer> Move(Direction direction, const Pieces& pieces,
                                const PostOptions& options) const;
  absl::Status CheckOwn(const LocalRegion* local, const RemoteRegion* remote) const;

  std::shared_ptr<io::AgentState> state_;
};

}  // namespace mori
