#include "mori/io/session/target.h"

#include "mori/base/system.h"

namespace mori::io {
namespace {

// How long a peer of this node gets to unmap a GPU's memory that has been withdrawn.
constexpr absl::Duration kGrace = absl::Seconds(3);
constexpr int64_t kMaxRequests = 1 << 16;
constexpr int64_t kMaxProofBytes = 64;

}  // namespace

absl::StatusOr<std::shared_ptr<Target>> Target::Create(SessionSetup setup,
                                                       std::shared_ptr<const Directory> directory) {
  std::shared_ptr<Target> target(new Target(std::move(setup), std::move(directory)));
  MORI_RETURN_IF_ERROR(target->Connect(&target->granted_));
  if (target->same_node()) {
    Message& greeting = target->setup_.opening.emplace_back();
    MORI_ASSIGN_OR_RETURN(target->guard_, NodeLink::Greet(greeting));
  }
  return target;
}

absl::Status Target::Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> /*fd*/) {
  if (topic != Topic::kAttach && topic != Topic::kWithdrawn)
    return InvalidArgument("it has sent a message out of turn");
  const uint64_t key = message.Int<int64_t>(0, Buffer::kMaxKey);
  if (topic == Topic::kWithdrawn) {
    withdrawn_.erase(StartOf(key));
    return message.Finish("a confirmation");
  }
  Directory::Request request{{key, message.Int()}, message.String()};
  MORI_RETURN_IF_ERROR(message.Finish("a request for a region"));
  MORI_RETURN_IF_ERROR(CheckRange("a proof's size", std::ssize(request.proof), 0, kMaxProofBytes));
  MORI_RETURN_IF_ERROR(CheckRange("its open requests", std::ssize(requests_), 0, kMaxRequests));
  MORI_RETURN_IF_ERROR(CheckBacklog());
  requests_.push_back(std::move(request));
  Serve();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Buffer>> Target::FindAsked() const {
  return directory_->Find(requests_.front(), setup_.nonce, peer().name);
}

void Target::Serve() {
  while (!requests_.empty() && busy_aside_ == 0 && failure().ok()) {
    const std::shared_ptr<Buffer> buffer = FindAsked().value_or(nullptr);
    if (buffer == nullptr || (buffer->gpu() == nullptr && nics().empty())) {
      Answer(buffer == nullptr ? Preparation() : Prepare(*buffer));
      continue;
    }
    const auto preparation = std::make_shared<Preparation>();
    Aside([this, buffer, preparation] { *preparation = Prepare(*buffer); },
          [this, preparation] {
            if (failure().ok()) Answer(*preparation);
            Serve();
          });
  }
}

Target::Preparation Target::Prepare(Buffer& buffer) {
  return {buffer.gpu() == nullptr ? absl::OkStatus() : PrepareStaging(*buffer.gpu()),
          buffer.RegisterWithNearest(nics()),
          same_node() ? NodeAccess::OfferOf(buffer) : NodeAccess::Offer()};
}

void Target::Answer(const Preparation& preparation) {
  // The buffer may have been deregistered while it was prepared.
  const absl::StatusOr<std::shared_ptr<Buffer>> found =
      preparation.status.ok() ? FindAsked() : preparation.status;
  WireWriter grant = Compose(Topic::kGrant);
  grant.Int(static_cast<int64_t>(requests_.front().pass.key)).Error(ErrorOf(found.status()));
  requests_.pop_front();
  if (!found.ok()) {
    grant.Int(0).Int(0).Int(0).String("").Int(0);
    return Send(std::move(grant.Error(ErrorOf(absl::OkStatus())).String("")));
  }
  Buffer& buffer = **found;
  granted_.Add(*found);
  connection_->Offer(buffer);
  for (const auto& fd : preparation.offer.fds) Send(Compose(Topic::kDescriptor), fd);
  grant.Int(buffer.size()).Int(buffer.writable() ? 1 : 0).Int(buffer.gpu() != nullptr ? 1 : 0);
  grant.String(ProcessId().value_or("")).Int(reinterpret_cast<intptr_t>(buffer.data()));
  Send(std::move(grant.Error(ErrorOf(preparation.nic_refusal)).String(preparation.offer.bytes)));
}

void Target::Withdraw(Buffer& buffer) {
  const auto found = granted_.regions().find(buffer.start());
  if (found == granted_.regions().end()) return;
  leaving_.push_back(found->second);
  granted_.Remove(buffer);
  WithdrawFromConnection();
  if (guard_ != nullptr) {
    // An initiator that was told first would wait for a second message.
    ++guard_->withdrawals;
    withdrawn_.emplace(buffer.start(), Deadline(kGrace));
  }
  Send(std::move(Compose(Topic::kWithdraw).Int(static_cast<int64_t>(buffer.key()))));
}

void Target::WithdrawFromConnection() {
  if (leaving_.empty() || !connection_->CanLetGo()) return;
  for (const auto& region : std::exchange(leaving_, {})) connection_->Withdraw(*region);
}

bool Target::Uses(const Buffer& buffer) {
  const auto is_it = [&](const auto& region) { return region.get() == &buffer; };
  if (connection_ != nullptr && (std::ranges::any_of(leaving_, is_it) || connection_->Uses(buffer)))
    return true;
  const auto unconfirmed = withdrawn_.find(buffer.start());
  if (unconfirmed == withdrawn_.end()) return false;
  if (!Stopped()) return true;
  // A GPU's memory should not be freed while a peer has it mapped.
  if (failure().ok() && buffer.gpu() != nullptr && !unconfirmed->second.passed()) return true;
  withdrawn_.erase(unconfirmed);
  return false;
}

absl::StatusOr<Pace> Target::Advance(int64_t slice) {
  WithdrawFromConnection();
  absl::StatusOr<Pace> pace = connection_->Progress(slice);
  if (connection_->has_refusals()) return InvalidArgument("it has refused what was not asked for");
  return pace;
}

void Target::StopAll() {
  // A peer that is stopped in a copy holds up only the buffers that it was granted.
  for (const auto& [start, region] : granted_.regions()) {
    leaving_.push_back(region);
    withdrawn_.emplace(start, Deadline(kGrace));
  }
  granted_ = {};
  // The initiator is never told of this withdrawal.
  if (guard_ != nullptr) ++guard_->withdrawals;
}

Pace Target::WindDown() {
  if (connection_ == nullptr) leaving_.clear();
  return Pace::kIdle;
}

}  // namespace mori::io
