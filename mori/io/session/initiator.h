// The side of a session that reads and writes. It chooses a link for each work, and keeps their
// order.
#pragma once

#include "mori/base/counters.h"
#include "mori/io/node/link.h"
#include "mori/io/session/directory.h"
#include "mori/io/session/net_link.h"
#include "mori/io/session/session.h"

namespace mori::io {

struct InitiatorOptions {
  Message greeting;  // within a node, the target's first message
  // Why a session between machines has no NICs, unless that was asked for.
  std::string lack_of_nics = {};
  std::function<void(const Work&)> observer = {};  // called with each work as it finishes
};

class Initiator final : public Session {
 public:
  static absl::StatusOr<std::shared_ptr<Initiator>> Create(SessionSetup setup,
                                                           InitiatorOptions options);

  // These do on the caller's thread, without the loop's lock, what must come before a work and can
  // take long: mapping, registering with NICs, and making streams and staging.
  absl::Status SetUp(const Plan& plan);
  // Gives whether the GPU maps the buffer.
  absl::StatusOr<bool> SetUp(Device& gpu, RemoteBuffer& remote);
  // Sets up a pair of buffers, and gives the link that they take now.
  absl::StatusOr<LinkKind> LinkBetween(const Part& part);

  // The rest needs the loop's lock.

  // Whether the first attempts to bring up rails are over. It fails if none is up and the session
  // must have one.
  absl::StatusOr<bool> Ready() const { return failure().ok() ? ready_ : failure(); }

  // Asks the target for a buffer, unless this side has it by the same pass. The result is
  // `answered` in a later turn. Its mappings and descriptors go once each Attach() has had its
  // Detach(), and its works have finished.
  std::shared_ptr<RemoteBuffer> Attach(const Pass& pass);
  void Detach(RemoteBuffer& remote);
  absl::StatusOr<LinkKind> KindFor(const Buffer& local, const RemoteBuffer& remote);

  // Starts a work, which may finish within the call. If its link then makes no progress for the
  // timeout, the session fails. A work that succeeds can start another as it finishes.
  void Start(const WorkPtr& work);
  void Stop(const WorkPtr& work, const absl::Status& why) override;
  bool has_work() const { return !works_.empty(); }

  // The totals of the works that have finished.
  const PeerCounters& counters() const { return counters_; }

  void Withdraw(Buffer& buffer) override;
  bool Uses(const Buffer& buffer) override;

 private:
  // What this side has of the buffer with one key, by any passes.
  struct Grants {
    int64_t held = 0;  // granted, and not yet unmapped
    bool withdrawn = false;
  };

  Initiator(SessionSetup setup, InitiatorOptions options)
      : Session(std::move(setup)), options_(std::move(options)) {}

  absl::Status Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) override;
  absl::Status TakeGrant(WireReader& message);
  absl::Status TakeWithdrawal(WireReader& message);
  absl::StatusOr<Pace> Advance(int64_t slice) override;
  void Salvage() override;
  void StopAll() override;
  bool Stopped() override { return works_.empty(); }
  Pace WindDown() override;
  void Free() override { node_.reset(); }

  absl::StatusOr<Link*> Route(const Plan& plan);
  Pace OpenGates();
  bool HoldsBack(const Work& atomic) const;
  void Dispatch();
  void StopThose(absl::FunctionRef<bool(const Part&)> uses, const absl::Status& why);
  void Collect();
  void Finish(const WorkPtr& work);
  void Count(const Work& work);
  void LetGo(RemoteBuffer& remote);
  void ForgetIfUnused(RemoteBuffer& remote);
  void Unmap(RemoteBuffer& remote);
  void DropGrant(uint64_t key);
  void CheckRails();
  absl::StatusOr<Pace> AdvanceLink(Link& link, int64_t slice);
  int64_t works_on_node() const { return node_ == nullptr ? 0 : node_->works(); }
  bool needs_rails() const { return setup_.connection.patience_for_rails.has_value(); }

  InitiatorOptions options_;
  NetLink net_{connection_};
  std::unique_ptr<NodeLink> node_;
  absl::StatusOr<bool> ready_ = false;
  std::atomic<bool> warns_of_tcp_ = !options_.lack_of_nics.empty();

  // By key, and then in the order of the requests, which is that of their answers.
  std::multimap<uint64_t, std::shared_ptr<RemoteBuffer>> remotes_;
  std::map<uint64_t, Grants> grants_;
  // The descriptors that have come for the next grant. Null for one that this process had no room
  // for.
  std::vector<std::shared_ptr<const Fd>> offered_fds_;

  uint64_t last_number_ = 0;
  std::map<uint64_t, WorkPtr> works_;  // the works that have not finished
  std::vector<std::pair<WorkPtr, Deadline>> gated_;
  std::deque<WorkPtr> waiting_;  // works that wait for a link; an atomic holds up those behind it
  int64_t atomics_ = 0;
  bool write_has_failed_ = false;

  PeerCounters counters_;
};

}  // namespace mori::io
