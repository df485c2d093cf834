// The link within one node: copies to mapped memory by the CPU or a GPU, or else cross-memory
// attach.
#pragma once

#include "mori/transport/copier.h"
#include "mori/transport/cross_copier.h"
#include "mori/transport/link.h"
#include "mori/transport/node_access.h"

namespace mori::transport {

class NodeLink final : public Link {
 public:
  static absl::StatusOr<std::unique_ptr<NodeLink>> Create(const Message& greeting, pid_t process);
  ~NodeLink() override { Close(); }

  absl::Status NoteGrant(RemoteBuffer& remote) override;
  absl::StatusOr<LinkKind> Reach(Buffer& local, RemoteBuffer& remote) override;
  absl::StatusOr<Pace> Progress(int64_t slice) override;
  void NoteWithdrawal() override { ++withdrawals_; }
  void Close() override;

 private:
  struct Launch {
    WorkPtr work;
    Copier* copier;
    Copier::Ticket ticket;
  };

  // Advance() starts the next bytes of a work, by CopyMapped(), CopyOnGpu() or cross-memory attach.
  // All three functions return how much of the slice they have used.
  absl::StatusOr<int64_t> Advance(const WorkPtr& work, int64_t slice);
  static int64_t CopyMapped(Work& work, char* mapped, int64_t slice);
  absl::StatusOr<int64_t> CopyOnGpu(const WorkPtr& work, Device& gpu, int64_t slice);

  absl::Status CollectLaunches();
  static NodeAccess& AccessOf(const Part& part) {
    return static_cast<NodeAccess&>(*part.remote->access);
  }
  RevocationGuard& guard() const { return *reinterpret_cast<RevocationGuard*>(page_.get()); }

  Memory page_;
  bool same_process_ = false;
  std::unique_ptr<CrossCopier> across_;  // null without the right to trace the peer
  uint64_t withdrawals_ = 0;
  Copiers copiers_;
  std::deque<Launch> launches_;
};

}  // namespace mori::transport
