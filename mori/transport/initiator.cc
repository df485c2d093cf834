#include "mori/transport/initiator.h"

#include "absl/time/clock.h"
#include "mori/base/log.h"
#include "mori/base/system.h"

namespace mori::transport {
namespace {

absl::Status AfterFailedWrite() {
  return absl::FailedPreconditionError("a write before this atomic has failed");
}

}  // namespace

Initiator::Initiator(SessionSetup setup)
    : Session(std::move(setup)),
      stream_(setup_.data.socket(), setup_.same_node ? LinkKind::kLocalSocket : LinkKind::kTcp) {}

void Initiator::SetDirectLink(std::unique_ptr<Link> link, bool required) {
  direct_ = std::move(link);
  direct_is_required_ = required;
}

absl::StatusOr<bool> Initiator::Ready() {
  MORI_RETURN_IF_ERROR(failure());
  absl::StatusOr<bool> ready = direct_ == nullptr ? true : direct_->Ready();
  if (ready.ok() || direct_is_required_) return ready;
  Log(LogLevel::kWarning,
      absl::StrCat("a peer is reached by TCP for now: ", ready.status().message()));
  return true;
}

std::vector<LinkEnd*> Initiator::ends() {
  if (direct_ == nullptr) return {&stream_};
  return {&stream_, direct_.get()};
}

std::shared_ptr<RemoteBuffer> Initiator::Attach(uint64_t key, int64_t epoch) {
  if (const auto known = remotes_.find(key); known != remotes_.end()) {
    ++known->second->attachments;
    return known->second;
  }
  auto remote = std::make_shared<RemoteBuffer>();
  remote->attachments = 1;
  remote->key = key;
  remote->answered = !failure().ok();
  remote->status = failure();
  if (!remote->answered) {
    remotes_[key] = remote;
    Send(std::move(Compose(Topic::kAttach).Int(static_cast<int64_t>(key)).Int(epoch)));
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
  remote.access.reset();
  remote.offered_fds.clear();
  remotes_.erase(remote.key);
}

absl::Status Initiator::Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> fd) {
  if (topic == Topic::kGrant) return TakeGrant(message);
  if (topic == Topic::kWithdraw) return TakeWithdrawal(message);
  if (topic == Topic::kDescriptor && setup_.same_node) {
    offered_fds_.push_back(std::move(fd));
    return absl::OkStatus();
  }
  if (topic != Topic::kLinkControl || direct_ == nullptr)
    return InvalidArgument("it has sent a message out of turn");
  const std::string bytes = message.String();
  WireReader for_link(bytes);
  return direct_->Take(for_link);
}

absl::Status Initiator::TakeGrant(WireReader& message) {
  const auto found = remotes_.find(static_cast<uint64_t>(message.Int()));
  if (found == remotes_.end() || found->second->answered)
    return InvalidArgument("it has granted a region unasked");
  const std::shared_ptr<RemoteBuffer> kept = found->second;
  RemoteBuffer& remote = *kept;
  const RankError error = message.Error();
  remote.size = message.Int<int64_t>(0, INT64_MAX);
  remote.writable = message.Int(0, 1) == 1;
  remote.on_gpu = message.Int(0, 1) == 1;
  const bool same_process = message.String() == ProcessId().value_or("none");
  const int64_t address = message.Int();
  remote.own_address = same_process ? address : 0;
  remote.offer = message.String();
  MORI_RETURN_IF_ERROR(message.Finish("a grant"));
  remote.offered_fds = std::exchange(offered_fds_, {});
  remote.answered = true;
  if (error.code != absl::StatusCode::kOk) {
    remote.status =
        absl::PermissionDeniedError(absl::StrCat("it refuses, saying ", Quoted(error.message)));
  } else if (std::ranges::count(remote.offered_fds, nullptr) > 0) {
    remote.status = absl::ResourceExhaustedError(
        "this process has no file descriptor left to take the region with (raise `ulimit -n`)");
  }
  if (!remote.status.ok()) {
    remote.offered_fds.clear();
    remotes_.erase(found);
  } else if (direct_ != nullptr) {
    MORI_RETURN_IF_ERROR(direct_->NoteGrant(remote));
  }
  ForgetIfUnused(remote);
  return absl::OkStatus();
}

absl::Status Initiator::TakeWithdrawal(WireReader& message) {
  const int64_t key = message.Int();
  const auto found = remotes_.find(static_cast<uint64_t>(key));
  // This side has forgotten the grant. If it has asked again since, a refusal follows.
  if (found == remotes_.end() || !found->second->answered) {
    if (direct_ != nullptr) direct_->NoteWithdrawal();
    Send(std::move(Compose(Topic::kWithdrawn).Int(key)));
    return CheckBacklog();
  }
  const auto entry = remotes_.extract(found);
  RemoteBuffer& remote = *entry.mapped();
  remote.status = absl::PermissionDeniedError("the peer has deregistered the region");
  ++remote.users;
  StopThose([&](const Part& part) { return part.remote.get() == &remote; }, remote.status);
  if (direct_ != nullptr) direct_->NoteWithdrawal();
  LetGo(remote);
  return absl::OkStatus();
}

void Initiator::LetGo(RemoteBuffer& remote) {
  if (--remote.users > 0) return;
  if (remote.status.ok()) return ForgetIfUnused(remote);
  remote.access.reset();
  remote.offered_fds.clear();
  if (failure().ok())
    Send(std::move(Compose(Topic::kWithdrawn).Int(static_cast<int64_t>(remote.key))));
}

absl::StatusOr<LinkKind> Initiator::KindFor(Buffer& local, RemoteBuffer& remote) {
  MORI_RETURN_IF_ERROR(failure());
  MORI_RETURN_IF_ERROR(remote.status);
  if (direct_ == nullptr) return stream_.kind();
  absl::StatusOr<LinkKind> kind = direct_->Reach(local, remote);
  if (absl::IsUnimplemented(kind.status())) return stream_.kind();
  if (kind.ok() || direct_is_required_) return kind;
  if (!std::exchange(has_warned_, true))
    Log(LogLevel::kWarning,
        absl::StrCat("a region is reached by a socket: ", kind.status().message()));
  return stream_.kind();
}

absl::StatusOr<Link*> Initiator::Route(const Plan& plan) {
  if ((plan.op == Op::kAtomic || plan.signals) && write_has_failed_) return AfterFailedWrite();
  if (plan.op == Op::kAtomic || direct_ == nullptr) return &stream_;
  for (const Part& part : plan.parts) {
    MORI_ASSIGN_OR_RETURN(const LinkKind kind, KindFor(*part.local, *part.remote));
    if (kind == stream_.kind()) return &stream_;
  }
  return direct_.get();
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

absl::StatusOr<Pace> Initiator::OpenGates() {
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

// Whether an atomic has to wait for earlier work. Only work on the direct link, or work that waits
// for a GPU's event, can delay it. The stream link, which carries the atomic, is ordered already.
bool Initiator::HoldsBack(const Work& atomic) const {
  return on_direct_link_ > 0 || std::ranges::any_of(gated_, [&](const auto& entry) {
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
    if (on_links_++ == 0) stall_ = Deadline(setup_.timeout);
    if (*link != &stream_) ++on_direct_link_;
    work->started_ns = absl::GetCurrentTimeNanos();
    (*link)->Start(work);
  }
}

void Initiator::Stop(const WorkPtr& work, const absl::Status& why) {
  if (work->number == 0) return;
  work->status.Update(why);
  const auto is_unsent_atomic = [](const WorkPtr& later) {
    return later->plan->op == Op::kAtomic && later->cursor.part() != nullptr;
  };
  if (work->plan->op == Op::kWrite && atomics_ > 0) {
    // Later atomics fail too, as they would signal bytes that never come. The stream leaves out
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
  for (Link* link : {static_cast<Link*>(&stream_), direct_.get()}) {
    for (const WorkPtr& work : link == nullptr ? std::vector<WorkPtr>() : link->TakeFinished()) {
      if (link != &stream_) --on_direct_link_;
      if (std::exchange(work->rerouted, false) && work->status.ok()) {
        work->cursor = Cursor(*work->plan);
        ++work->retries;
        stream_.Start(work);
      } else {
        --on_links_;
        Finish(work);
      }
    }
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
  if (stream_.kind() == LinkKind::kTcp) counters_.network_bytes += bytes;
  counters_.retries += work.retries;
  if (work.started_ns != 0)
    counters_.wait_ns += std::max<int64_t>(0, absl::GetCurrentTimeNanos() - work.started_ns);
  if (observer_) observer_(work);
}

absl::Status Initiator::CheckProgress() {
  const uint64_t steps = stream_.steps() + (direct_ == nullptr ? 0 : direct_->steps());
  if (std::exchange(steps_, steps) != steps) stall_ = Deadline(setup_.timeout);
  if (!stall_.passed()) return absl::OkStatus();
  const absl::Status problem = on_direct_link_ > 0 ? direct_->Ready().status() : absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat("no byte has moved for ",
                                                  absl::FormatDuration(setup_.timeout),
                                                  problem.ok() ? "" : ": ", problem.message()));
}

absl::StatusOr<Pace> Initiator::Advance(int64_t slice) {
  const uint64_t last_before = last_number_;
  MORI_ASSIGN_OR_RETURN(Pace pace, OpenGates());
  Dispatch();
  if (direct_ != nullptr) {
    const absl::StatusOr<Pace> direct = direct_->Progress(slice);
    Collect();
    MORI_RETURN_IF_ERROR(direct.status());
    pace = std::max(pace, *direct);
    Dispatch();
    // Works from behind an atomic may have gone to the direct link.
    if (on_direct_link_ > 0 && *direct == Pace::kIdle && direct_->has_queue())
      pace = std::max(pace, Pace::kPolling);
  }
  const absl::StatusOr<Pace> streaming = stream_.Progress(slice);
  Collect();
  MORI_RETURN_IF_ERROR(streaming.status());
  if (on_links_ > 0) MORI_RETURN_IF_ERROR(CheckProgress());
  if (last_number_ != last_before) return Pace::kMoving;  // one work has started another
  return std::max({pace, *streaming, on_links_ > 0 ? Pace::kWaiting : Pace::kIdle});
}

void Initiator::Salvage() {
  stream_.Progress(kLongSlice).IgnoreError();
  Collect();
}

void Initiator::StopAll() {
  for (const auto& [key, remote] : remotes_) {
    remote->answered = true;
    remote->status = failure();
    ++remote->users;
  }
  StopThose([](const Part& /*part*/) { return true; }, failure());
  if (direct_ != nullptr) direct_->Close();
  Collect();
  for (const auto& [key, remote] : std::exchange(remotes_, {})) LetGo(*remote);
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

}  // namespace mori::transport
