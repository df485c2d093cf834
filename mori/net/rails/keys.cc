#include "mori/net/rails/keys.h"

#include "mori/device/device.h"

namespace mori::net {
namespace {

// How long a peer has to return a key, which is longer than its NIC's retries take.
absl::Duration RecallTime(const RdmaSettings& rdma) {
  const absl::Duration retries = absl::Nanoseconds(4096) *
                                 (int64_t{1} << rdma.ack_timeout.value_or(16)) *
                                 (1 + rdma.retries.value_or(6));
  return std::clamp(1.5 * retries, absl::Seconds(3), absl::Minutes(5));
}

WireWriter& Write(WireWriter& message, RemoteAddress at) {
  return message.Int(at.key).Int(static_cast<int64_t>(at.address));
}

RemoteAddress ReadRemoteAddress(WireReader& message) {
  return {message.Int<uint32_t>(0, UINT32_MAX), static_cast<uint64_t>(message.Int())};
}

}  // namespace

void Keys::SendOffer(Region& region, int nic, bool answers) {
  const Nics& nics = context_.options.nics;
  Device* const gpu = region.gpu();
  const NicSet nearest = Nearest(nics, gpu);
  const NicSet wanted = region.size() == 0 ? NicSet() : nic < 0 ? nearest : NicSet().set(nic);
  WireWriter offer = RailContext::Compose(Topic::kOffer);
  Write(offer.Int(answers ? 1 : 0), region.start()).Int(region.size());
  offer.Int(region.access() == RdmaAccess::kReadWrite ? 1 : 0);
  offer.Int(static_cast<int64_t>(reinterpret_cast<uintptr_t>(region.data()) % 8));
  offer.Int(gpu == nullptr ? 0 : 1 + gpu->info().ordinal);
  offer.Int(gpu != nullptr && !gpu->info().orders_nic_writes ? 1 : 0);
  offer.Int(static_cast<int64_t>(nearest.to_ullong())).Int(static_cast<int64_t>(wanted.count()));
  for (int i = 0; i < std::ssize(nics); ++i) {
    if (!wanted[i]) continue;
    const absl::StatusOr<const Registration*> registration = region.RegisteredWith(nics[i]);
    offer.Int(i).Int(registration.ok() ? 1 : 0);
    offer.String(registration.ok() ? (*registration)->Key() : registration.status().message());
  }
  offered_.insert(region.start());
  context_.Send(offer);
}

absl::Status Keys::TakeOffer(WireReader& message) {
  if (message.Int(0, 1) == 1) asked_.reset();
  OfferedRegion offered{ReadRemoteAddress(message), message.Int<int64_t>(0, INT64_MAX),
                        message.Int(0, 1) == 1,     message.Int(0, 7),
                        message.Int(0, INT32_MAX),  message.Int(0, 1) == 1,
                        NicSet(message.Int())};
  std::shared_ptr<OfferedRegion>& known = peers_[offered.start];
  if (known == nullptr) known = std::make_shared<OfferedRegion>(std::move(offered));
  for (int left = message.Int(0, kMaxNics); left > 0; --left) {
    const int nic = message.Int(0, kMaxNics - 1);
    const bool has_key = message.Int(0, 1) == 1;
    const std::string key = message.String();
    known->keys.try_emplace(
        nic, has_key ? context_.options.nics[0]->ParseKey(key, known->bytes)
                     : absl::FailedPreconditionError(absl::StrCat(
                           "the peer's NIC refuses its memory, saying ", Quoted(key))));
  }
  return message.Finish("an offer of keys");
}

absl::Status Keys::Take(Topic topic, WireReader& message) {
  if (topic == Topic::kOffer) return TakeOffer(message);
  if (topic == Topic::kUnknown) {
    denied_ = std::exchange(asked_, std::nullopt);
    return message.Finish("a refusal of keys");
  }
  const RemoteAddress at = ReadRemoteAddress(message);
  if (topic == Topic::kAsk) {
    const auto bytes = message.Int<int64_t>(1, kMaxOpBytes);
    const int nic = message.Int(-1, static_cast<int>(context_.options.nics.size()) - 1);
    MORI_RETURN_IF_ERROR(message.Finish("a request for keys"));
    const RegionTable* const regions = context_.options.regions;
    Region* const region = regions == nullptr
                               ? nullptr
                               : regions->Find(at, bytes, RegionTable::Use::kPeerReads).region;
    WireWriter unknown = RailContext::Compose(Topic::kUnknown);
    region == nullptr ? context_.Send(unknown) : SendOffer(*region, nic, /*answers=*/true);
  } else if (topic == Topic::kRecall) {
    if (peers_.erase(at) == 0) return InvalidArgument("it has recalled keys that it never offered");
    to_return_.push_back(at);
  } else if (const auto found = std::ranges::find(recalled_, at, &Recalled::start);
             found != recalled_.end()) {
    recalled_.erase(found);
  }
  return message.Finish("a message about keys");
}

void Keys::Recall(const Region& region) {
  if (region.access() == RdmaAccess::kLocal || offered_.erase(region.start()) == 0) return;
  WireWriter recall = RailContext::Compose(Topic::kRecall);
  context_.Send(Write(recall, region.start()));
  recalled_.push_back({region.start(), &region, Deadline(RecallTime(context_.options.rdma))});
}

bool Keys::IsRecalling(const Region& region) const {
  return std::ranges::count(recalled_, &region, &Recalled::region) > 0;
}

bool Keys::GiveUpOnLateRecalls() {
  if (recalled_.empty() || !recalled_.front().deadline.passed()) return false;
  recalled_.clear();
  return true;
}

std::shared_ptr<const OfferedRegion> Keys::Find(RemoteAddress at, int64_t bytes) const {
  const auto after = peers_.upper_bound(at);
  if (after == peers_.begin()) return nullptr;
  const auto& [start, region] = *std::prev(after);
  return start.key == at.key && Fits(at.address - start.address, bytes, region->bytes) ? region
                                                                                       : nullptr;
}

bool Keys::Ask(RemoteAddress at, int64_t bytes, int nic) {
  if (std::exchange(denied_, std::nullopt) == at) return false;
  if (asked_) return true;
  asked_ = at;
  WireWriter question = RailContext::Compose(Topic::kAsk);
  context_.Send(Write(question, at).Int(bytes).Int(nic));
  return true;
}

void Keys::Return(RemoteAddress start) {
  WireWriter message = RailContext::Compose(Topic::kReturn);
  context_.Send(Write(message, start));
}

}  // namespace mori::net
