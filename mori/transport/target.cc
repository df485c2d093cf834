#include "mori/transport/target.h"

#include "mori/base/system.h"

namespace mori::transport {
namespace {

// A NIC that still has a peer's requests for a region refuses them once the region is gone, which
// would fail the peer's other transfers too. So the peer gets this long to confirm a withdrawal,
// which is longer than its NIC's retries take.
constexpr absl::Duration kGrace = absl::Seconds(3);

}  // namespace

absl::Status Target::Take(Topic topic, WireReader& message, std::shared_ptr<const Fd> /*fd*/) {
  if (topic == Topic::kAttach) return TakeAttach(message);
  if (topic == Topic::kWithdrawn) {
    withdrawn_.erase(static_cast<uint64_t>(message.Int()));
    return message.Finish("a confirmation");
  }
  if (topic != Topic::kLinkControl || direct_ == nullptr)
    return InvalidArgument("it has sent a message out of turn");
  const std::string bytes = message.String();
  WireReader for_link(bytes);
  return direct_->Take(for_link);
}

absl::Status Target::TakeAttach(WireReader& message) {
  const int64_t key = message.Int();
  const int64_t epoch = message.Int();
  MORI_RETURN_IF_ERROR(message.Finish("a request for a region"));
  MORI_RETURN_IF_ERROR(CheckBacklog());
  const auto found = directory_.Find(static_cast<uint64_t>(key), setup_.peer_name, epoch);
  WireWriter grant = Compose(Topic::kGrant);
  grant.Int(key).Error({found.status().code(), -1, std::string(found.status().message())});
  if (!found.ok()) {
    Send(std::move(grant.Int(0).Int(0).Int(0).String("").Int(0).String("")));
    return absl::OkStatus();
  }
  const std::shared_ptr<Buffer>& buffer = *found;
  MORI_ASSIGN_OR_RETURN(const std::string process, ProcessId());
  stream_.Grant(buffer);
  const LinkTarget::AccessOffer offer =
      direct_ == nullptr ? LinkTarget::AccessOffer() : direct_->Grant(buffer);
  for (const auto& fd : offer.fds) Send(Compose(Topic::kDescriptor), fd);
  grant.Int(buffer->size()).Int(buffer->writable() ? 1 : 0).Int(buffer->gpu() != nullptr ? 1 : 0);
  grant.String(process).Int(reinterpret_cast<intptr_t>(buffer->data()));
  Send(std::move(grant.String(offer.bytes)));
  return absl::OkStatus();
}

void Target::Withdraw(Buffer& buffer) {
  if (!stream_.Has(buffer)) return;
  stream_.Withdraw(buffer);
  Send(std::move(Compose(Topic::kWithdraw).Int(static_cast<int64_t>(buffer.key()))));
  if (direct_ == nullptr) return;
  direct_->Withdraw(buffer);
  withdrawn_.emplace(buffer.key(), Deadline(kGrace));
}

bool Target::Uses(const Buffer& buffer) {
  const auto unconfirmed = withdrawn_.find(buffer.key());
  if (unconfirmed == withdrawn_.end()) return false;
  if (!Stopped()) return true;
  // A GPU's memory should not be freed while a peer has it mapped.
  if (failure().ok() && buffer.gpu() != nullptr && !unconfirmed->second.passed()) return true;
  withdrawn_.erase(buffer.key());
  return false;
}

absl::StatusOr<Pace> Target::Advance(int64_t slice) {
  MORI_ASSIGN_OR_RETURN(const Pace pace, stream_.Progress(slice));
  if (withdrawn_.empty() || !direct_->CanForce()) return pace;
  for (const auto& [key, deadline] : withdrawn_) {
    if (deadline.passed())
      return absl::DeadlineExceededError("it has not let go of a region that was deregistered");
  }
  return std::max(pace, Pace::kWaiting);
}

void Target::StopAll() {
  // A peer that is stopped in a copy holds up only the buffers that it was granted.
  for (const auto& [key, buffer] : stream_.granted()) withdrawn_.emplace(key, Deadline(kGrace));
  stream_.Close();
  if (direct_ != nullptr) direct_->Close();
}

}  // namespace mori::transport
