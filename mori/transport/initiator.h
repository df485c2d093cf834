// The side of a session that reads and writes. It chooses a link for each work, and keeps their
// order.
#pragma once

#include "mori/base/counters.h"
#include "mori/transport/session.h"
#include "mori/transport/stream_link.h"

namespace mori::transport {

class Initiator final : public Session {
 public:
  explicit Initiator(SessionSetup setup);

  // For making the direct link.
  using Session::control_sender;
  // Sets the link to try first. If it is not `required`, its errors leave a work to the stream.
  void SetDirectLink(std::unique_ptr<Link> link, bool required);
  absl::StatusOr<bool> Ready();

  // Asks the target for a buffer. The result is `answered` in a later Progress(). Its mappings and
  // descriptors go once each Attach() has had its Detach(), and its works have finished.
  std::shared_ptr<RemoteBuffer> Attach(uint64_t key, int64_t epoch);
  void Detach(RemoteBuffer& remote);
  absl::StatusOr<LinkKind> KindFor(Buffer& local, RemoteBuffer& remote);

  // Starts a work, which may finish within the call. If the session then makes no progress for its
  // timeout, the session fails. A work that succeeds can start another as it finishes.
  void Start(const WorkPtr& work);
  void Stop(const WorkPtr& work, const absl::Status& why);
  bool has_work() const { return !works_.empty(); }

  // The totals of the works that have finished.
  const PeerCounters& counters() const { return counters_; }
  // Has `observer` called with each work as it finishes.
  void Observe(std::function<void(const Work&)> observer) { observer_ = std::move(observer); }

  void Withdraw(Buffer& buffer) override;
  bool Uses(const Buffer& buffer) override;

 private:
  absl::Status Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) override;
  absl::Status TakeGrant(WireReader& message);
  absl::Status TakeWithdrawal(WireReader& message);
  absl::StatusOr<Pace> Advance(int64_t slice) override;
  void Salvage() override;
  void StopAll() override;
  bool Stopped() override { return works_.empty(); }
  std::vector<LinkEnd*> ends() override;

  absl::StatusOr<Link*> Route(const Plan& plan);
  absl::StatusOr<Pace> OpenGates();
  bool HoldsBack(const Work& atomic) const;
  void Dispatch();
  void StopThose(absl::FunctionRef<bool(const Part&)> uses, const absl::Status& why);
  void Collect();
  void Finish(const WorkPtr& work);
  void Count(const Work& work);
  void LetGo(RemoteBuffer& remote);
  void ForgetIfUnused(RemoteBuffer& remote);
  absl::Status CheckProgress();

  StreamLink stream_;
  std::unique_ptr<Link> direct_;
  bool direct_is_required_ = false;
  bool has_warned_ = false;

  std::map<uint64_t, std::shared_ptr<RemoteBuffer>> remotes_;
  // The descriptors that have come for the next grant. Null for one that this process had no room
  // for.
  std::vector<std::shared_ptr<const Fd>>
      offered_fds_;  // null for one that this process had no room for

  uint64_t last_number_ = 0;
  std::map<uint64_t, WorkPtr> works_;  // the works that have not finished
  std::vector<std::pair<WorkPtr, Deadline>> gated_;
  std::deque<WorkPtr> waiting_;  // works that wait for a link; an atomic holds up those behind it
  int64_t atomics_ = 0;
  int64_t on_links_ = 0;
  int64_t on_direct_link_ = 0;
  bool write_has_failed_ = false;

  PeerCounters counters_;
  std::function<void(const Work&)> observer_;

  uint64_t steps_ = 0;
  Deadline stall_{absl::ZeroDuration()};
};

}  // namespace mori::transport
