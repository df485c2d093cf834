// The link within one node: copies to mapped memory by the CPU or a GPU, or else cross-memory
// attach.
#pragma once

#include "mori/base/message_socket.h"
#include "mori/io/node/access.h"
#include "mori/io/node/copier.h"
#include "mori/io/node/cross_copier.h"
#include "mori/io/node/protocol.h"
#include "mori/io/session/link.h"

namespace mori::io {

class NodeLink final : public Link {
 public:
  // The target's part: makes the guard, and the greeting that the initiator passes to Create().
  static absl::StatusOr<std::shared_ptr<RevocationGuard>> Greet(Message& greeting);
  static absl::StatusOr<std::unique_ptr<NodeLink>> Create(const Message& greeting, pid_t process);

  // Called when the target has granted the buffer.
  absl::Status NoteGrant(RemoteBuffer& remote, int64_t address, NodeAccess::Offer offer) const;
  // Called for each buffer that the target says it has taken back.
  void NoteWithdrawal() { ++withdrawals_; }

  // A GPU that maps a buffer needs a copier. AddCopier() takes one only if the GPU has none.
  bool HasCopier(Device& gpu) const { return copiers_.contains(&gpu); }
  void AddCopier(Device& gpu, std::unique_ptr<Copier>& copier) {
    copiers_.try_emplace(&gpu, std::move(copier));
  }

  // How the link would move bytes between the two buffers, if it can.
  std::optional<LinkKind> KindFor(const Buffer& local, const RemoteBuffer& remote) const;
  absl::StatusOr<Pace> Progress(int64_t slice) override;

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
  static NodeAccess& AccessOf(const Part& part) { return *part.remote->access; }

  std::shared_ptr<RevocationGuard> guard_;
  bool same_process_ = false;
  std::unique_ptr<CrossCopier> across_;  // null without the right to trace the peer
  uint64_t withdrawals_ = 0;
  std::map<Device*, std::unique_ptr<Copier>> copiers_;
  std::deque<Launch> launches_;
};

}  // namespace mori::io
