// The side of a session whose buffers are read and written.
#pragma once

#include "mori/io/node/link.h"
#include "mori/io/session/directory.h"
#include "mori/io/session/session.h"

namespace mori::io {

class Target final : public Session {
 public:
  // Within a node, the session opens with the greeting that the initiator waits for.
  static absl::StatusOr<std::shared_ptr<Target>> Create(SessionSetup setup,
                                                        std::shared_ptr<const Directory> directory);

  void Withdraw(Buffer& buffer) override;
  bool Uses(const Buffer& buffer) override;

 private:
  // What has to be done for a buffer before it is granted.
  struct Preparation {
    absl::Status status;
    absl::Status nic_refusal;
    NodeAccess::Offer offer;
  };

  Target(SessionSetup setup, std::shared_ptr<const Directory> directory)
      : Session(std::move(setup)), directory_(std::move(directory)) {}

  absl::Status Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) override;
  absl::StatusOr<Pace> Advance(int64_t slice) override;
  void StopAll() override;
  Pace WindDown() override;
  bool Stopped() override { return guard_ == nullptr || guard_->idle() || peer_has_stopped(); }
  void Free() override { guard_.reset(); }

  // These are for the oldest request.
  absl::StatusOr<std::shared_ptr<Buffer>> FindAsked() const;
  void Serve();
  void Answer(const Preparation& preparation);
  Preparation Prepare(Buffer& buffer);
  void WithdrawFromConnection();

  const std::shared_ptr<const Directory> directory_;
  std::shared_ptr<RevocationGuard> guard_;  // within a node
  std::deque<Directory::Request> requests_;
  net::RegionTable granted_;
  // What is no longer granted, and the connection has yet to let go of.
  std::vector<std::shared_ptr<net::Region>> leaving_;
  // Within a node, the buffers whose withdrawal the initiator has not confirmed, and how long it
  // has for that.
  std::map<net::RemoteAddress, Deadline> withdrawn_;
};

}  // namespace mori::io
