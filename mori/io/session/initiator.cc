#include "mori/io/session/initiator.h"

#include "absl/time/clock.h"
#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"

namespace mori::io {
namespace {

absl::Status AfterFailedWrite() {
  return absl::FailedPreconditionError("a write before this atomic has failed");
}

}  // namespace

absl::StatusOr<std::shared_ptr<Initiator>> Initiator::Create(SessionSetup setup,
                                                             InitiatorOptions options) {
  const Message greeting = std::exchange(options.greeting, {});
  const std::optional<Credentials> peer = PeerCredentials(setup.control.socket().get());
  std::shared_ptr<Initiator> initiator(new Initiator(std::move(setup), std::move(options)));
  if (initiator->same_node()) {
    MORI_ASSIGN_OR_RETURN(initiator->node_,
                          NodeLink::Create(greeting, peer.value_or(Credentials{}).process));
  }
  MORI_RETURN_IF_ERROR(initiator->Connect(nullptr));
  return initiator;
}

absl::Status Initiator::SetUp(const Plan& plan) {
  size_t mapped_parts = 0;
  for (const Part& part : plan.parts) {
    // Memory that a NIC refuses is staged.
    if (!nics().empty()) part.local->RegisterWithNearest(nics()).IgnoreError();
    if (warns_of_tcp_ && (part.local->gpu() != nullptr || part.remote->on_gpu)) {
      warns_of_tcp_ = false;
      WarnOnce(absl::StrCat("GPU memory goes to other machines by TCP: ", options_.lack_of_nics));
    }
    if (part.local->gpu() == nullptr) continue;
    MORI_ASSIGN_OR_RETURN(const bool mapped, SetUp(*part.local->gpu(), *part.remote));
    mapped_parts += mapped ? 1 : 0;
  }
  // One part can send a whole plan through the socket.
  if (mapped_parts == 0 || mapped_parts == plan.parts.size()) return absl::OkStatus();
  for (const Part& part : plan.parts) {
    if (part.local->gpu() != nullptr) MORI_RETURN_IF_ERROR(PrepareStaging(*part.local->gpu()));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Initiator::SetUp(Device& gpu, RemoteBuffer& remote) {
  const MutexLock once(remote.setting_up);
  if (const auto found = remote.is_mapped_by.find(&gpu); found != remote.is_mapped_by.end())
    return found->second;
  bool usable = false;
  bool has_copier = false;
  NodeAccess* access = nullptr;
  DriveIfRunning([&] {
    usable = remote.status.ok();
    if (!usable) return;
    ++remote.users;
    ++busy_aside_;
    access = remote.access.get();
    has_copier = node_ != nullptr && node_->HasCopier(gpu);
  });
  if (!usable) return false;  // which its works will say
  absl::StatusOr<std::unique_ptr<Copier>> copier = nullptr;
  Memory mapping = access == nullptr ? nullptr : access->Map(&gpu);
  const bool mapped = mapping != nullptr;
  if (mapped && !has_copier) copier = Copier::Create(gpu);
  const absl::Status status = mapped ? copier.status() : PrepareStaging(gpu);
  DriveIfRunning([&] {
    if (mapped && status.ok()) {
      access->Keep(&gpu, std::move(mapping));
      node_->AddCopier(gpu, *copier);
    }
    --busy_aside_;
    LetGo(remote);
  });
  MORI_RETURN_IF_ERROR(status);
  return remote.is_mapped_by[&gpu] = mapped;
}

absl::StatusOr<LinkKind> Initiator::LinkBetween(const Part& part) {
  MORI_RETURN_IF_ERROR(CheckOrigin());
  MORI_RETURN_IF_ERROR(SetUp({.parts = {part}}));
  absl::StatusOr<LinkKind> kind;
  MORI_RETURN_IF_ERROR(Drive([&] { kind = KindFor(*part.local, *part.remote); }));
  return kind.ok() ? kind : Blame(kind.status());
}

void Initiator::CheckRails() {
  ready_ = connection_->Ready();
  if (ready_.ok() || needs_rails()) return;
  WarnOnce(absl::StrCat("a peer is reached by TCP for now: ", ready_.status().message()));
  ready_ = true;
}

std::shared_ptr<RemoteBuffer> Initiator::Attach(const Pass& pass) {
  const uint64_t key = pass.key;
  const std::string proof = pass.ProofFor(setup_.nonce);
  for (auto [known, end] = remotes_.equal_range(key); known != end; ++known) {
    // Only the target can tell whether another pass for the same key is good.
    if (known->second->proof != proof) continue;
    ++known->second->attachments;
    return known->second;
  }
  auto remote = std::make_shared<RemoteBuffer>();
  remote->attachments = 1;
  remote->key = key;
  remote->proof = proof;
  remote->answered = !failure().ok();
  remote->status = failure();
  if (!remote->answered) {
    remotes_.emplace(key, remote);
    WireWriter request = Compose(Topic::kAttach);
    request.Int(static_cast<int64_t>(key)).Int(pass.epoch).String(proof);
    Send(std::move(request));
  }
  return remote;
}

void Initiator::Detach(RemoteBuffer& remote) {
  --remote.attachments;
  ForgetIfUnused(remote);
}

// Forgets a buffer that has no attachment and no work. The target is not told, as it keeps nothing
// for a grant that outlasts the buffer.
void Initiator::ForgetIfUnused(RemoteBuffer& remote) {
  if (remote.attachments > 0 || remote.users > 0 || !remote.answered || !remote.status.ok()) return;
  remote.status = absl::FailedPreconditionError("the remote region has been detached");
  Unmap(remote);
  auto entry = remotes_.lower_bound(remote.key);
  while (entry->second.get() != &remote) ++entry;
  remotes_.erase(entry);
}

void Initiator::Unmap(RemoteBuffer& remote) {
  if (remote.on_gpu && remote.access != nullptr)
    return Aside([access = std::move(remote.access)] {},
                 [this, key = remote.key] { DropGrant(key); });
  remote.access.reset();
  DropGrant(remote.key);
}

// Within a node, the target waits for the confirmation of a withdrawal before it frees GPU memory.
void Initiator::DropGrant(uint64_t key) {
  if (!failure().ok() || --grants_[key].held > 0) return;
  if (grants_.extract(key).mapped().withdrawn)
    Send(std::move(Compose(Topic::kWithdrawn).Int(static_cast<int64_t>(key))));
}

absl::Status Initiator::Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) {
  if (topic == Topic::kGrant) return TakeGrant(message);
  if (topic == Topic::kWithdraw) return TakeWithdrawal(message);
  if (topic != Topic::kDescriptor || !same_node())
    return InvalidArgument("it has sent a message out of turn");
  offered_fds_.push_back(std::move(fd));
  return absl::OkStatus();
}

absl::Status Initiator::TakeGrant(WireReader& message) {
  const auto [first, end] = remotes_.equal_range(static_cast<uint64_t>(message.Int()));
  const auto found =
      std::find_if(first, end, [](const auto& each) { return !each.second->answered; });
  if (found == end) return InvalidArgument("it has granted a region unasked");
  const std::shared_ptr<RemoteBuffer> kept = found->second;
  RemoteBuffer& remote = *kept;
  const RankError error = message.Error();
  remote.size = message.Int<int64_t>(0, Buffer::kMaxBytes);
  remote.writable = message.Int(0, 1) == 1;
  remote.on_gpu = message.Int(0, 1) == 1;
  const bool same_process = message.String() == ProcessId().value_or("none");
  const int64_t address = message.Int();
  remote.own_address = same_process ? address : 0;
  const RankError nic_refusal = message.Error();
  remote.nic_refusal = {nic_refusal.code, absl::StrCat("the peer's NIC refuses its memory, saying ",
                                                       Quoted(nic_refusal.message))};
  NodeAccess::Offer offer{message.String(), std::exchange(offered_fds_, {})};
  MORI_RETURN_IF_ERROR(message.Finish("a grant"));
  remote.answered = true;
  if (error.code != absl::StatusCode::kOk) {
    remote.status =
        absl::PermissionDeniedError(absl::StrCat("it refuses, saying ", Quoted(error.message)));
  } else if (std::ranges::count(offer.fds, nullptr) > 0) {
    remote.status = absl::ResourceExhaustedError(
        "this process has no file descriptor left to take the region with (raise `ulimit -n`)");
  }
  if (!remote.status.ok()) {
    remotes_.erase(found);
    return absl::OkStatus();
  }
  ++grants_[remote.key].held;
  if (node_ != nullptr) MORI_RETURN_IF_ERROR(node_->NoteGrant(remote, address, std::move(offer)));
  ForgetIfUnused(remote);
  return absl::OkStatus();
}

absl::Status Initiator::TakeWithdrawal(WireReader& message) {
  const auto key = static_cast<uint64_t>(message.Int());
  const absl::Status why = absl::PermissionDeniedError("the peer has deregistered the region");
  grants_[key] = {grants_[key].held + 1, /*withdrawn=*/true};
  // A request that has no answer yet stays, for the refusal that follows.
  std::vector<std::shared_ptr<RemoteBuffer>> gone;
  for (auto [each, end] = remotes_.equal_range(key); each != end && each->second->answered;
       each = remotes_.erase(each)) {
    each->second->status = why;
    ++each->second->users;
    gone.push_back(each->second);
  }
  StopThose([&](const Part& part) { return part.remote->key == key; }, why);
  if (node_ != nullptr) node_->NoteWithdrawal();
  for (const auto& remote : gone) LetGo(*remote);
  DropGrant(key);
  return CheckBacklog();
}

void Initiator::LetGo(RemoteBuffer& remote) {
  if (--remote.users > 0) return;
  remote.status.ok() ? ForgetIfUnused(remote) : Unmap(remote);
}

absl::StatusOr<LinkKind> Initiator::KindFor(const Buffer& local, const RemoteBuffer& remote) {
  MORI_RETURN_IF_ERROR(failure());
  MORI_RETURN_IF_ERROR(remote.status);
  if (node_ != nullptr) return node_->KindFor(local, remote).value_or(LinkKind::kLocalSocket);
  if (needs_rails()) {
    MORI_RETURN_IF_ERROR(remote.nic_refusal);
  } else if (!remote.nic_refusal.ok() || !connection_->CheckOneSided(StartOf(remote.key)).ok()) {
    return LinkKind::kTcp;
  }
  return nics()[0]->info().transport == Transport::kVerbs ? LinkKind::kVerbs : LinkKind::kLibfabric;
}

absl::StatusOr<Link*> Initiator::Route(const Plan& plan) {
  if ((plan.op == Op::kAtomic || plan.signals) && write_has_failed_) return AfterFailedWrite();
  if (plan.op == Op::kAtomic) return &net_;
  for (const Part& part : plan.parts) {
    if (needs_rails()) MORI_RETURN_IF_ERROR(part.remote->nic_refusal);
    if (node_ != nullptr && !node_->KindFor(*part.local, *part.remote)) return &net_;
  }
  return node_ != nullptr ? static_cast<Link*>(node_.get()) : &net_;
}

void Initiator::Start(const WorkPtr& work) {
  work->status = failure();
  for (const Part& part : work->plan->parts) {
    work->status.Update(part.remote->status);
    if (part.local != nullptr && part.local->withdrawn())
      work->status.Update(absl::FailedPreconditionError("the local region has been deregistered"));
  }
  if (!work->status.ok()) {
    write_has_failed_ |= work->plan->op == Op::kWrite;
    return std::exchange(work->finished, nullptr)(*work);
  }
  for (const Part& part : work->plan->parts) ++part.remote->users;
  work->number = ++last_number_;
  work->posted_ns = absl::GetCurrentTimeNanos();
  if (work->plan->op == Op::kAtomic) ++atomics_;
  works_.emplace_hint(works_.end(), work->number, work);
  if (work->after != nullptr) {
    gated_.emplace_back(work, Deadline(setup_.timeout));
  } else {
    waiting_.push_back(work);
  }
}

Pace Initiator::OpenGates() {
  std::erase_if(gated_, [&](const std::pair<WorkPtr, Deadline>& entry) {
    const auto& [work, deadline] = entry;
    if (work->number == 0) return true;
    const absl::StatusOr<bool> passed = work->after_on->HasPassed(work->after.get());
    if (passed.value_or(false)) {
      // The work goes in front of any atomic that is waiting for it.
      atomics_ > 0 ? waiting_.push_front(work) : waiting_.push_back(work);
    } else if (!passed.ok() || deadline.passed()) {
      Stop(work, passed.ok() ? absl::DeadlineExceededError(absl::StrCat(
                                   "the stream that it was to follow has not got there in ",
                                   absl::FormatDuration(setup_.timeout)))
                             : passed.status());
    }
    return passed.value_or(true) || work->number == 0;
  });
  return gated_.empty() ? Pace::kIdle : Pace::kPolling;
}

// Whether an atomic has to wait for earlier work. Only work on the link within the node, or work
// that waits for a GPU's event, can delay it. The connection, which carries the atomic, is ordered.
bool Initiator::HoldsBack(const Work& atomic) const {
  return works_on_node() > 0 || std::ranges::any_of(gated_, [&](const auto& entry) {
           return entry.first->number != 0 && entry.first->number < atomic.number;
         });
}

void Initiator::Dispatch() {
  while (!waiting_.empty()) {
    const WorkPtr work = waiting_.front();
    if (work->number != 0 && work->plan->op == Op::kAtomic && HoldsBack(*work)) return;
    waiting_.pop_front();
    if (work->number == 0) continue;
    const absl::StatusOr<Link*> link = Route(*work->plan);
    if (!link.ok()) {
      Stop(work, link.status());
      continue;
    }
    work->started_ns = absl::GetCurrentTimeNanos();
    (*link)->Start(work);
  }
}

void Initiator::Stop(const WorkPtr& work, const absl::Status& why) {
  if (work->number == 0) return;
  work->status.Update(why);
  write_has_failed_ |= work->plan->op == Op::kWrite;
  const auto is_unsent_atomic = [](const WorkPtr& later) {
    return later->plan->op == Op::kAtomic && later->cursor.part() != nullptr;
  };
  if (work->plan->op == Op::kWrite && atomics_ > 0) {
    // Later atomics fail too, as they would signal bytes that never come. A link leaves out
    // works that have failed.
    for (auto later = works_.upper_bound(work->number); later != works_.end(); ++later) {
      if (is_unsent_atomic(later->second)) later->second->status.Update(AfterFailedWrite());
    }
  }
  if (work->link == nullptr) return Finish(work);
  work->link->Stop(work);
  Collect();
}

void Initiator::StopThose(absl::FunctionRef<bool(const Part&)> uses, const absl::Status& why) {
  std::vector<WorkPtr> chosen;
  for (const auto& [number, work] : works_) {
    if (work->plan->parts.empty() ? !failure().ok() : std::ranges::any_of(work->plan->parts, uses))
      chosen.push_back(work);
  }
  for (const WorkPtr& work : chosen) Stop(work, why);
}

void Initiator::Collect() {
  for (Link* link : {static_cast<Link*>(&net_), static_cast<Link*>(node_.get())}) {
    for (const WorkPtr& work : link == nullptr ? std::vector<WorkPtr>() : link->TakeFinished())
      Finish(work);
  }
}

void Initiator::Finish(const WorkPtr& work) {
  works_.erase(std::exchange(work->number, 0));
  if (work->plan->op == Op::kAtomic) --atomics_;
  write_has_failed_ |= work->plan->op == Op::kWrite && !work->status.ok();
  Count(*work);
  std::exchange(work->finished, nullptr)(*work);
  // Last, so that a work which has just been started takes the buffers over.
  for (const Part& part : work->plan->parts) LetGo(*part.remote);
}

void Initiator::Count(const Work& work) {
  const int64_t bytes = work.status.ok() ? work.plan->bytes : 0;
  ++counters_.operations;
  counters_.bytes += bytes;
  if (!same_node()) counters_.network_bytes += bytes;
  if (connection_ != nullptr) counters_.retries = connection_->traffic().replays;
  if (work.started_ns != 0)
    counters_.wait_ns += std::max<int64_t>(0, absl::GetCurrentTimeNanos() - work.started_ns);
  if (options_.observer) options_.observer(work);
}

absl::StatusOr<Pace> Initiator::AdvanceLink(Link& link, int64_t slice) {
  absl::StatusOr<Pace> pace = link.Progress(slice);
  Collect();
  if (!pace.ok() || link.works() == 0) return pace;
  if (!link.IsStalled(setup_.timeout)) return std::max(*pace, Pace::kWaiting);
  const absl::Status problem = connection_->Ready().status();
  return absl::DeadlineExceededError(absl::StrCat("no byte has moved for ",
                                                  absl::FormatDuration(setup_.timeout),
                                                  problem.ok() ? "" : ": ", problem.message()));
}

absl::StatusOr<Pace> Initiator::Advance(int64_t slice) {
  const uint64_t last_before = last_number_;
  if (ready_.ok() && !*ready_) CheckRails();
  Pace pace = OpenGates();
  Dispatch();
  if (node_ != nullptr) {
    MORI_ASSIGN_OR_RETURN(const Pace copying, AdvanceLink(*node_, slice));
    const int64_t before = node_->works();
    Dispatch();  // of the works behind an atomic
    pace = std::max(pace, node_->works() > before ? Pace::kMoving : copying);
  }
  MORI_ASSIGN_OR_RETURN(const Pace sending, AdvanceLink(net_, slice));
  // One work may have started another.
  return last_number_ != last_before ? Pace::kMoving : std::max(pace, sending);
}

void Initiator::Salvage() {
  net_.Progress(net::kLongSlice).IgnoreError();
  Collect();
}

void Initiator::StopAll() {
  net_.Close();
  for (const auto& [key, remote] : remotes_) {
    remote->answered = true;
    remote->status = failure();
    ++remote->users;
  }
  StopThose([](const Part& /*part*/) { return true; }, failure());
  for (const auto& [key, remote] : std::exchange(remotes_, {})) LetGo(*remote);
  gated_.clear();
  waiting_.clear();
  offered_fds_.clear();
}

Pace Initiator::WindDown() {
  net_.Progress(0).IgnoreError();
  if (node_ != nullptr) node_->Progress(0).IgnoreError();
  Collect();
  return works_.empty() ? Pace::kIdle : Pace::kPolling;
}

void Initiator::Withdraw(Buffer& buffer) {
  StopThose([&](const Part& part) { return part.local.get() == &buffer; },
            absl::CancelledError("the local region has been deregistered"));
}

bool Initiator::Uses(const Buffer& buffer) {
  return std::ranges::any_of(works_, [&](const auto& entry) {
    return std::ranges::any_of(entry.second->plan->parts,
                               [&](const Part& part) { return part.local.get() == &buffer; });
  });
}

}  // namespace mori::io
