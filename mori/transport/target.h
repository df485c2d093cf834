// The side of a session whose buffers are read and written.
#pragma once

#include "mori/transport/session.h"
#include "mori/transport/stream_target.h"

namespace mori::transport {

class Target final : public Session {
 public:
  Target(SessionSetup setup, const Directory& directory)
      : Session(std::move(setup)), directory_(directory), stream_(setup_.data.socket()) {}

  using Session::control_sender;
  void SetDirectLink(std::unique_ptr<LinkTarget> link) { direct_ = std::move(link); }
  // Sends the first message of the session.
  void Greet(const Message& greeting) { setup_.control.Send(greeting); }

  void Withdraw(Buffer& buffer) override;
  bool Uses(const Buffer& buffer) override;

 private:
  absl::Status Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) override;
  absl::Status TakeAttach(WireReader& message);
  absl::StatusOr<Pace> Advance(int64_t slice) override;
  void StopAll() override;
  bool Stopped() override { return direct_ == nullptr || direct_->Fenced() || peer_has_stopped(); }
  std::vector<LinkEnd*> ends() override { return {&stream_}; }

  const Directory& directory_;
  StreamTarget stream_;
  std::unique_ptr<LinkTarget> direct_;
  // The keys whose withdrawal the initiator has not confirmed, and how long it has for that.
  std::map<uint64_t, Deadline> withdrawn_;
};

}  // namespace mori::transport
