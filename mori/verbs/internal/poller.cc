#include "mori/verbs/internal/poller.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "mori/base/interrupt.h"

namespace mori::verbs {
namespace {

constexpr absl::Duration kSpin = absl::Microseconds(50);
constexpr Poller::Tag kTagUnit = uint64_t{1} << 32;

}  // namespace

absl::StatusOr<std::shared_ptr<Poller>> Poller::Create(std::shared_ptr<const Domain> domain,
                                                       int entries, const Poller* beside) {
  MORI_RETURN_IF_ERROR(domain->CheckOrigin());
  const Library& library = domain->library;
  ibv_context* const context = domain->context.get();
  auto poller = std::make_shared<Poller>();
  if (beside != nullptr) {
    poller->channel_ = beside->channel_;
  } else {
    MORI_ASSIGN_OR_RETURN(poller->channel_,
                          Own(library.create_comp_channel(context), library.destroy_comp_channel,
                              "making a completion channel", domain));
    MORI_RETURN_IF_ERROR(MakeNonBlocking(poller->channel_->fd));
  }
  entries = std::min(entries, domain->limits.max_cqe);
  MORI_ASSIGN_OR_RETURN(poller->cq_,
                        Own(library.create_cq(context, entries, nullptr, poller->channel_.get(), 0),
                            library.destroy_cq, "making a completion queue", poller->channel_));
  poller->domain_ = std::move(domain);
  return poller;
}

absl::StatusOr<Poller::Tag> Poller::Add(Client* client, int depth) {
  const int64_t needed = reserved_ + depth;
  if (needed > cq_->cqe) {
    const int64_t most = domain_->limits.max_cqe;
    const int64_t wanted = std::min(std::max<int64_t>(needed, int64_t{2} * cq_->cqe), most);
    const int error =
        needed > most ? EINVAL : domain_->library.resize_cq(cq(), static_cast<int>(wanted));
    if (error == ENOMEM) return VerbsError("enlarging a completion queue", error);
    if (error != 0) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the completion queue needs ", needed, " entries, but has ", cq_->cqe,
                       " and cannot grow; create it larger (up to ", most,
                       "), or use more queues or less depth"));
    }
  }
  ready_.Reserve(needed);
  do {
    last_tag_ += kTagUnit;
  } while (last_tag_ == 0 || !members_.try_emplace(last_tag_, Member{client, depth}).second);
  reserved_ = needed;
  return last_tag_;
}

void Poller::Remove(Tag tag) {
  const auto member = members_.extract(tag);
  if (!member.empty()) reserved_ -= member.mapped().depth;
}

absl::Status Poller::Drain() {
  MORI_RETURN_IF_ERROR(domain_->CheckOrigin());
  constexpr int kBatch = 32;
  ibv_wc entries[kBatch];
  const auto tag_of = [](const ibv_wc& entry) { return entry.wr_id & ~(kTagUnit - 1); };
  for (int count = kBatch; count == kBatch;) {
    count = ibv_poll_cq(cq(), kBatch, entries);
    if (count < 0)
      return absl::InternalError(absl::StrCat("polling ", domain_->info.name, " failed"));
    for (int first = 0, end = 0; first < count; first = end) {
      const Tag tag = tag_of(entries[first]);
      while (end < count && tag_of(entries[end]) == tag) ++end;
      if (const auto member = members_.find(tag); member != members_.end())
        member->second.client->CompleteAll({entries + first, entries + end});
    }
    if (count > 0 && followers_ > 0) changed_.notify_all();
  }
  return absl::OkStatus();
}

void Poller::InspectIfDue() {
  if (!next_inspection_.passed()) return;
  for (const auto& [tag, member] : members_) member.client->Inspect();
  next_inspection_ = Deadline(absl::Seconds(1));
}

absl::Status Poller::WaitUntil(LightLock& lock, Deadline deadline, absl::FunctionRef<bool()> done) {
  for (const Deadline spin(kSpin);;) {
    MORI_RETURN_IF_ERROR(Drain());
    if (done()) return absl::OkStatus();
    InspectIfDue();
    if (deadline.passed()) return absl::DeadlineExceededError("");
    if (spin.passed()) MORI_RETURN_IF_ERROR(Sleep(lock, deadline, done));
    const bool interrupted = WithoutLock(lock, Interrupt::Asked);
    if (interrupted && !done()) return absl::CancelledError("the wait was interrupted");
  }
}

// Sleeps only briefly, so that the waiter also sees changes that raise no interrupt of the NIC's.
absl::Status Poller::Sleep(LightLock& lock, Deadline deadline, absl::FunctionRef<bool()> done) {
  const int milliseconds = std::min<int>(deadline.PollMilliseconds(), Interrupt::kInterval.count());
  if (has_leader_) {
    ++followers_;
    changed_.wait_for(lock, std::chrono::milliseconds(milliseconds));
    --followers_;
    return absl::OkStatus();
  }
  MORI_RETURN_IF_ERROR(Arm());
  if (!done()) {
    has_leader_ = true;
    pollfd entry{channel_->fd, POLLIN, 0};
    WithoutLock(lock, [&] { return poll(&entry, 1, milliseconds); });
    has_leader_ = false;
    ForgetInterrupts();
  }
  if (followers_ > 0) changed_.notify_all();
  return absl::OkStatus();
}

// Only entries that come after the request for an event raise an interrupt, so this drains the
// earlier ones.
absl::Status Poller::Arm() {
  if (const int error = ibv_req_notify_cq(cq(), 0); error != 0)
    return VerbsError("asking for a completion event", error);
  return Drain();
}

void Poller::ForgetInterrupts() {
  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  while (domain_->library.get_cq_event(channel_.get(), &queue, &unused) == 0) {
    domain_->library.ack_cq_events(queue, 1);
    WakeUser();
  }
}

void Poller::WakeUser() {
  if (std::exchange(user_armed_, false)) eventfd_write(user_waker_.get(), 1);
}

int Poller::Take(std::span<RdmaCompletion> completions) {
  const size_t count = std::min({completions.size(), ready_.size(), size_t{INT32_MAX}});
  for (size_t i = 0; i < count; ++i) completions[i] = ready_[i];
  ready_.Drop(count);
  return static_cast<int>(count);
}

absl::StatusOr<int> Poller::Poll(std::span<RdmaCompletion> completions) {
  MORI_RETURN_IF_ERROR(domain_->CheckOrigin());
  completions = completions.first(std::min(completions.size(), size_t{INT32_MAX}));
  // Places are left only if no earlier completion is.
  taker_ = completions.data() + Take(completions);
  takers_end_ = completions.data() + completions.size();
  absl::Status status = Drain();
  if (status.ok() && taker_ == completions.data() && !has_completions()) InspectIfDue();
  const auto count = static_cast<int>(taker_ - completions.data());
  taker_ = takers_end_ = nullptr;
  // An error that lasts is given by the next call.
  if (!status.ok() && count == 0) return status;
  return count;
}

absl::StatusOr<int> Poller::ArmForUser() {
  if (!user_epoll_.valid()) {
    Fd epoll(epoll_create1(EPOLL_CLOEXEC));
    user_waker_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!epoll.valid() || !user_waker_.valid()) return SystemError("making an event descriptor");
    for (const int fd : {channel_->fd, user_waker_.get()}) {
      epoll_event readable{.events = EPOLLIN};
      if (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &readable) != 0)
        return SystemError("making an event descriptor");
    }
    user_epoll_ = std::move(epoll);
  }
  ForgetInterrupts();
  eventfd_t wakes = 0;
  eventfd_read(user_waker_.get(), &wakes);
  user_armed_ = true;
  MORI_RETURN_IF_ERROR(Arm());
  if (has_completions()) WakeUser();
  return user_epoll_.get();
}

}  // namespace mori::verbs
