// How a MultiRail's ops complete, also after a rail has failed. issue.cc has how they start.
#include "mori/net/rails/multi_rail.h"

#include <cstring>

namespace mori::net {
namespace {

// A connection is full with this much waiting to be issued.
constexpr size_t kFullEntries = 512;
constexpr int64_t kFullWaitingBytes = 2 << 20;

}  // namespace

MultiRail::MultiRail(Loop& loop, const ConnectionOptions& options)
    : loop_(loop),
      context_{options,
               TcpConnection(loop, options, std::bind_front(&MultiRail::TakeMessage, this))} {}

MultiRail::~MultiRail() {
  for (ActiveRail& rail : rails_.active()) rail.Close();
  for (verbs::Fifo<Entry>* entries : {&issued_, &waiting_}) {
    for (; !entries->empty(); entries->Drop(1)) {
      const Entry& entry = (*entries)[0];
      if (entry.slot == nullptr) continue;
      entry.staging->Finish();
      entry.staging->GiveBack(entry.slot);
    }
  }
}

void MultiRail::Post(const Op& op) {
  Entry entry{.op = op, .own_region = op.region};
  if (op.code == OpCode::kPutInline)
    std::memcpy(entry.inline_bytes.data(), op.local, kMaxInlineBytes);
  waiting_.Push(entry);
  ++posted_;
  waiting_bytes_ += op.bytes;
  traffic_.bytes += op.bytes;
  full_ = waiting_.size() >= kFullEntries || waiting_bytes_ >= kFullWaitingBytes;
}

void MultiRail::Push(int64_t slice) {
  IssueAll();
  full_ = waiting_.size() >= kFullEntries || waiting_bytes_ >= kFullWaitingBytes;
  context_.socket.Push(slice);
}

void MultiRail::Watch(Poller& poller) {
  context_.socket.Watch(poller);
  rails_.Watch(poller);
}

absl::Status MultiRail::TakeMessage(absl::string_view bytes) {
  WireReader message(bytes);
  const auto topic = static_cast<Topic>(message.Int(0, static_cast<int>(Topic::kReturn)));
  if (topic == Topic::kHello) return rails_.TakeHello(message);
  if (topic == Topic::kOpen) return rails_.TakeOpen(message);
  if (topic != Topic::kOpened) return keys_.Take(topic, message);
  const auto number = message.Int(0, kMaxRails);
  if (number >= std::ssize(rails_.active())) return InvalidArgument("it has named an unknown rail");
  ActiveRail& rail = rails_.active()[number];
  MORI_ASSIGN_OR_RETURN(const ActiveRail::Fence fence, rail.TakeAnswer(message));
  Replay(rail, fence);
  OrderOf(rail) = {};
  rail.Resume();
  return absl::OkStatus();
}

// Refuses an op, and the later signals that could announce it.
void MultiRail::Refuse(Entry& entry, Verdict verdict) {
  const auto refuse = [&](Entry& refused, Verdict why) {
    const OpCode code = refused.op.code;
    refusals_.push_back(
        {refused.op.tag, refused.op.remote, why, code == OpCode::kGet || code == OpCode::kFetch});
    refused.is_settled = true;
    refused.destination = nullptr;
  };
  refuse(entry, verdict);
  if (verdict == Verdict::kAfterRefusal || entry.op.code == OpCode::kGet) return;
  has_refused_ |= context_.options.strictness != Strictness::kNone;
  for (verbs::Fifo<Entry>* entries : {&issued_, &waiting_}) {
    for (size_t i = 0; i < entries->size(); ++i) {
      Entry& later = (*entries)[i];
      const bool is_unsent =
          entries == &waiting_ ||
          (entry.rail != nullptr && later.rail == entry.rail && later.serial > entry.serial);
      if (is_unsent && !later.is_settled && later.role == Entry::Role::kOp &&
          IsSignal(later.op.code) && (has_refused_ || later.op.tag == entry.op.tag)) {
        refuse(later, Verdict::kAfterRefusal);
      }
    }
  }
}

void MultiRail::Replay(ActiveRail& rail, ActiveRail::Fence fence) {
  const bool ordered = rail.nic()->info().ordered;
  const uint64_t reached = fence.marker / 2;
  bool in_doubt = fence.marker % 2 == 1;
  std::vector<Entry*> lost;
  for (size_t i = 0; i < issued_.size(); ++i) {
    Entry& entry = issued_[i];
    if (entry.rail != &rail || entry.on_rail <= rail.completed()) continue;
    lost.push_back(&entry);
    const Op& op = entry.op;
    const bool writes = op.code != OpCode::kGet;
    if (entry.role == Entry::Role::kMarker && entry.serial > reached) in_doubt = false;
    if (entry.role != Entry::Role::kOp || entry.is_settled || (writes && entry.serial < reached))
      continue;
    if (writes &&
        (!fence.holds || (op.code == OpCode::kStore && !op.is_flag && (in_doubt || !ordered)))) {
      Refuse(entry, Verdict::kInDoubt);
    } else if (entry.is_released && !entry.is_bounced) {
      if (writes) Refuse(entry, Verdict::kCancelled);
    } else {
      Op again = op;
      if (again.code == OpCode::kPutInline) again.code = OpCode::kPut;  // from its cell
      context_.socket.Post(again);
      last_on_socket_ = context_.socket.posted();
      ++traffic_.replays;
      if (writes) traffic_.nic_bytes -= op.bytes;
    }
  }
  const uint64_t quiet = lost.empty() ? 0 : QuietSocket();
  for (Entry* const entry : lost) {
    entry->rail = nullptr;
    entry->on_socket = quiet;
  }
}

// Does what is left of an entry whose request or op has completed.
bool MultiRail::Finish(Entry& entry) {
  if (entry.destination != nullptr) {
    if (entry.staging != nullptr && entry.staging->room() == 0) return false;
    char* const to = std::exchange(entry.destination, nullptr);
    entry.staging == nullptr ? void(std::memcpy(to, entry.op.local, entry.op.bytes))
                             : entry.staging->Copy(to, entry.op.local, entry.op.bytes);
    if (entry.staging != nullptr) entry.ticket = entry.staging->ticket();
  }
  if (entry.slot != nullptr) {
    status_.Update(entry.staging->status());
    if (!entry.staging->IsDone(entry.ticket)) return false;
    entry.staging->GiveBack(entry.slot);
    --slots_;
  }
  if (entry.role == Entry::Role::kReturn) keys_.Return(entry.op.remote);
  if (entry.role == Entry::Role::kOp) completed_ += entry.counts;
  return true;
}

bool MultiRail::Retire() {
  const size_t before = issued_.size();
  for (const Refusal& refusal : context_.socket.TakeRefusals()) {
    has_refused_ |= context_.options.strictness != Strictness::kNone && !refusal.reads;
    refusals_.push_back(refusal);
  }
  for (; !issued_.empty(); issued_.Drop(1)) {
    Entry& entry = issued_[0];
    if ((entry.rail != nullptr && entry.rail->completed() < entry.on_rail) ||
        context_.socket.completed() < entry.on_socket || !Finish(entry)) {
      break;
    }
  }
  return issued_.size() != before;
}

absl::StatusOr<Pace> MultiRail::Progress(int64_t slice) {
  // The socket is first, so that what the NICs completed before the peer went is counted.
  const absl::StatusOr<Pace> socket = context_.socket.Progress(slice);
  const bool polled = rails_.Poll();
  const bool retired = Retire();
  MORI_RETURN_IF_ERROR(socket.status());
  if (keys_.GiveUpOnLateRecalls()) rails_.ClosePassiveEnds();
  // The client must hear of a refusal before the signals that it posts next can go.
  if (refusals_.empty()) Push(slice);
  traffic_.full_sends = context_.socket.traffic().full_sends;
  MORI_RETURN_IF_ERROR(status_);
  if (waiting_.empty()) without_rails_.reset();
  if (without_rails_ && without_rails_->passed()) return rails_.problem();
  if (std::exchange(has_moved_, false) || polled || retired || !refusals_.empty())
    return Pace::kMoving;
  const bool nics_work = std::ranges::any_of(rails_.active(), [](const ActiveRail& rail) {
    return rail.completed() != rail.added() && rail.state() != ActiveRail::State::kAsking;
  });
  if (nics_work) return std::max(*socket, Pace::kPolling);
  return std::max(*socket,
                  waiting_.empty() && !keys_.is_recalling() ? Pace::kIdle : Pace::kWaiting);
}

bool MultiRail::CanLetGo() {
  bool all = context_.socket.CanLetGo();
  for (verbs::Fifo<Entry>* entries : {&issued_, &waiting_}) {
    for (size_t i = 0; i < entries->size(); ++i) {
      const Entry& entry = (*entries)[i];
      const bool reads = entries == &waiting_ && entry.op.code == OpCode::kPut &&
                         entry.op.gpu != nullptr && !entry.is_settled;
      Staging* const staging =
          reads ? loop_.StagingFor(entry.op.gpu).value_or(nullptr) : entry.staging;
      if (staging != nullptr) all &= staging->Responds(reads);
    }
  }
  return all;
}

void MultiRail::ReleaseThose(absl::FunctionRef<bool(const Entry&)> matches) {
  for (verbs::Fifo<Entry>* entries : {&issued_, &waiting_}) {
    for (size_t i = 0; i < entries->size(); ++i) {
      Entry& entry = (*entries)[i];
      if (entry.role != Entry::Role::kOp || entry.is_released || !matches(entry)) continue;
      entry.is_released = true;
      entry.destination = nullptr;
      if (entry.slot != nullptr && !entry.staging->IsDone(entry.ticket)) entry.staging->Finish();
      if (entries == &issued_ || entry.is_bounced || entry.is_settled) continue;
      Op& op = entry.op;
      if (op.code == OpCode::kPut) {
        context_.socket.Post(op);  // which takes a copy next
        entry.on_socket = last_on_socket_ = context_.socket.posted();
      }
      if (op.code == OpCode::kSend) Refuse(entry, Verdict::kCancelled);
      entry.is_settled |= op.code == OpCode::kPut || op.code == OpCode::kGet;
      op.local = nullptr;
      op.region = nullptr;
    }
  }
}

void MultiRail::Release(uint64_t tag) {
  ReleaseThose([tag](const Entry& entry) { return entry.op.tag == tag; });
  context_.socket.Release(tag);
}

void MultiRail::Withdraw(const Region& region) {
  ReleaseThose([&region](const Entry& entry) { return entry.own_region == &region; });
  keys_.Recall(region);
  context_.socket.Withdraw(region);
}

bool MultiRail::AnyIsOnANic(absl::FunctionRef<bool(const Entry&)> matches) const {
  for (size_t i = 0; i < issued_.size(); ++i) {
    const Entry& entry = issued_[i];
    if (entry.rail != nullptr && entry.role == Entry::Role::kOp && !entry.is_bounced &&
        entry.rail->state() == ActiveRail::State::kUp && entry.rail->completed() < entry.on_rail &&
        matches(entry)) {
      return true;
    }
  }
  return false;
}

bool MultiRail::Uses(uint64_t tag) const {
  return AnyIsOnANic([tag](const Entry& entry) { return entry.op.tag == tag; });
}

bool MultiRail::Uses(const Region& region) const {
  return keys_.IsRecalling(region) ||
         AnyIsOnANic([&region](const Entry& entry) { return entry.own_region == &region; });
}

absl::Status MultiRail::CheckOneSided(RemoteAddress remote) {
  if (!rails_.Ready().value_or(false)) return rails_.problem();
  const std::shared_ptr<const OfferedRegion> region = keys_.Find(remote, 0);
  absl::Status status;
  if (region == nullptr) return status;
  for (const auto& [nic, key] : region->keys) {
    if (region->nearest[nic]) status.Update(key.status());
  }
  return status;
}

}  // namespace mori::net
