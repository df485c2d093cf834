#include "mori/channel/mailbox_proxy.h"

#include <cstring>

#include "absl/base/dynamic_annotations.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/channel/sync/wait.h"
#include "mori/kernels/cpu_lane.h"

namespace mori {
namespace {

constexpr int64_t kPieceBytes = 128 << 10;

template <class T>
uint64_t RunAtomic(const ProxyRequest& request, char* word) {
  return CpuLane::Atomic<T>(request.op, reinterpret_cast<T*>(word), request.value,
                            request.expected);
}

}  // namespace

struct MailboxProxy::Desk {
  alignas(128) uint64_t posted;  // by all callers
  Waker waker;
};

struct MailboxProxy::Mailbox {
  alignas(128) uint64_t posted;
  ProxyRequest request;
  alignas(128) uint64_t answered;
  uint64_t result;
  FaultKind fault;
  alignas(128) char data[kPieceBytes];
};

int64_t MailboxProxy::Bytes(int ranks) { return sizeof(Desk) + ranks * sizeof(Mailbox); }

MailboxProxy::Desk& MailboxProxy::DeskOf(int owner) const {
  return *mailboxes_.region().At<Desk>(owner, 0);
}

MailboxProxy::Mailbox& MailboxProxy::MailboxOf(int owner, int caller) const {
  return *mailboxes_.region().At<Mailbox>(owner, Bytes(caller));
}

absl::StatusOr<std::unique_ptr<MailboxProxy>> MailboxProxy::Start(const ChannelContext& context,
                                                                  SymmetricMemory mailboxes) {
  std::unique_ptr<MailboxProxy> proxy(new MailboxProxy(context, std::move(mailboxes)));
  MORI_ASSIGN_OR_RETURN(proxy->server_,
                        StartThread("mori-proxy", [self = proxy.get()] { self->Serve(); }));
  return proxy;
}

MailboxProxy::~MailboxProxy() {
  stopping_ = true;
  CpuLane::Wake(&DeskOf(context_.rank).waker);
  if (server_.joinable()) server_.join();
}

void MailboxProxy::Offer(uint64_t key, std::span<char> memory) {
  const std::scoped_lock lock(mutex_);
  offered_[key] = memory;
}

void MailboxProxy::Withdraw(uint64_t key) {
  const std::scoped_lock lock(mutex_);
  offered_.erase(key);
}

uint64_t MailboxProxy::Call(int peer, ProxyRequest request, void* data) {
  using Kind = ProxyRequest::Kind;
  const std::scoped_lock lock(callers_[peer]);
  Mailbox& mailbox = MailboxOf(peer, context_.rank);
  for (int64_t done = 0; done < request.bytes; done += kPieceBytes) {
    // After a failure, the owner may still be working on the mailbox.
    if (HasFailed<CpuLane>(context_)) return 0;
    const int64_t bytes = Min(kPieceBytes, request.bytes - done);
    mailbox.request = request;
    mailbox.request.offset += done;
    mailbox.request.bytes = bytes;
    if (request.kind == Kind::kPut)
      std::memcpy(mailbox.data, static_cast<char*>(data) + done, bytes);
    if (!Post(peer, mailbox)) return 0;
    if (request.kind == Kind::kGet)
      std::memcpy(static_cast<char*>(data) + done, mailbox.data, bytes);
  }
  return mailbox.result;
}

bool MailboxProxy::Post(int peer, Mailbox& mailbox) {
  const uint64_t number = CpuLane::Load(&mailbox.posted) + 1;
  CpuLane::StoreRelease(&mailbox.posted, number);
  CpuLane::FetchAdd(&DeskOf(peer).posted, 1);
  CpuLane::Wake(&DeskOf(peer).waker);
  return WaitInLane<CpuLane>(context_, {peer, Step::kAnswer}, &mailbox.answered,
                             [number](uint64_t seen) { return seen == number; }) &&
         (mailbox.fault == FaultKind::kNone ||
          (mailbox.fault == FaultKind::kMisaligned
               ? Raise<CpuLane>(context_, mailbox.fault, mailbox.request.offset,
                                mailbox.request.bytes, peer)
               : Raise<CpuLane>(context_, mailbox.fault, peer)));
}

void MailboxProxy::Serve() {
  Desk& desk = DeskOf(context_.rank);
  for (uint64_t served = 0; !stopping_;) {
    const auto woken = [&](uint64_t posted) { return posted != served || stopping_; };
    if (!CpuLane::SpinUntil(&desk.posted, woken, &desk.waker)) continue;
    served = CpuLane::LoadAcquire(&desk.posted);
    for (int caller = 0; caller < context_.size; ++caller) {
      Mailbox& mailbox = MailboxOf(context_.rank, caller);
      const uint64_t number = CpuLane::LoadAcquire(&mailbox.posted);
      if (number == CpuLane::Load(&mailbox.answered)) continue;
      const std::scoped_lock lock(mutex_);
      // What orders these accesses after the owner's own passes through the caller's process, where
      // ThreadSanitizer cannot follow.
      ABSL_ANNOTATE_IGNORE_READS_AND_WRITES_BEGIN();
      mailbox.fault = Execute(mailbox);
      ABSL_ANNOTATE_IGNORE_READS_AND_WRITES_END();
      CpuLane::StoreRelease(&mailbox.answered, number);
      CpuLane::Wake(&context_.ControlOf(caller)->waker);
      CpuLane::Wake(&context_.ControlOf(context_.rank)->waker);
    }
  }
}

FaultKind MailboxProxy::Execute(Mailbox& mailbox) {
  const ProxyRequest request = mailbox.request;
  const auto found = offered_.find(request.key);
  if (found == offered_.end() || request.offset < 0 || request.bytes < 0 ||
      request.bytes > kPieceBytes || request.offset > std::ssize(found->second) - request.bytes) {
    return FaultKind::kWithdrawn;
  }
  char* place = found->second.data() + request.offset;
  switch (request.kind) {
    case ProxyRequest::Kind::kPut:
      std::memcpy(place, mailbox.data, request.bytes);
      return FaultKind::kNone;
    case ProxyRequest::Kind::kGet:
      std::memcpy(mailbox.data, place, request.bytes);
      return FaultKind::kNone;
    case ProxyRequest::Kind::kAtomic:
      if (reinterpret_cast<uintptr_t>(place) % (request.bytes == 8 ? 8 : 4) != 0)
        return FaultKind::kMisaligned;
      mailbox.result = request.bytes == 8 ? RunAtomic<uint64_t>(request, place)
                                          : RunAtomic<uint32_t>(request, place);
      return FaultKind::kNone;
  }
  return FaultKind::kWithdrawn;
}

}  // namespace mori
