#include "mori/net/rails/active_rail.h"

#include "mori/base/log.h"

namespace mori::net {
namespace {

// A site may have its NICs retry for minutes, for which ops should not wait.
constexpr absl::Duration kProbeTime = absl::Seconds(3);
constexpr absl::Duration kLongestPause = absl::Seconds(8);

}  // namespace

std::string ActiveRail::Describe() const {
  return absl::StrCat("the rail from ", nic()->info().name, " to NIC ", peer_nic_, " of ",
                      context_.options.peer_name);
}

void ActiveRail::Ask() {
  rail_.reset();
  chain_.clear();
  chains_.clear();
  bytes_in_flight_ = 0;
  absl::StatusOr<std::unique_ptr<Rail>> rail = nic()->NewRail(context_.options.rail);
  connected_ = rail.status();
  if (rail.ok()) rail_ = *std::move(rail);
  context_.Send(RailContext::Compose(Topic::kOpen)
                    .Int(number_)
                    .Int(peer_nic_)
                    .String(rail_ ? rail_->Handle() : ""));
  state_ = State::kAsking;
}

void ActiveRail::GoDown(absl::Status problem) {
  if (is_new()) Log(LogLevel::kInfo, absl::StrCat(Describe(), " is down: ", problem.message()));
  rail_.reset();
  chains_.clear();
  bytes_in_flight_ = 0;
  completed_ = added_;
  problem_ = std::move(problem);
  state_ = State::kDown;
  next_try_ = Deadline(pause_);
  pause_ = std::min(2 * pause_, kLongestPause);
}

void ActiveRail::Revive() {
  if (state_ == State::kDown && next_try_.passed()) Ask();
}

absl::StatusOr<ActiveRail::Fence> ActiveRail::TakeAnswer(WireReader& message) {
  const Fence fence{static_cast<uint64_t>(message.Int()), message.Int(0, 1) == 1};
  const std::string handle = message.String();
  const std::string key_or_reason = message.String();
  MORI_RETURN_IF_ERROR(message.Finish("an answer about a rail"));
  if (state_ != State::kAsking) return InvalidArgument("an answer about a rail was not asked for");
  connected_.Update([&]() -> absl::Status {
    if (handle.empty() || !rail_)
      return absl::UnavailableError(absl::StrCat("the peer says ", Quoted(key_or_reason)));
    MORI_ASSIGN_OR_RETURN(markers_,
                          nic()->ParseKey(key_or_reason, context_.markers.region().size()));
    return rail_->Connect(handle);
  }());
  return fence;
}

void ActiveRail::Resume() {
  completed_ = added_;
  const absl::StatusOr<const Registration*> own = context_.markers.region().RegisteredWith(nic());
  connected_.Update(own.status());
  if (!connected_.ok()) return GoDown(connected_);
  Add({.reads = true,
       .local = *own,
       .local_offset = int64_t{8} * kMaxRails,
       .remote = markers_.get(),
       .bytes = 8});
  PostChain();
  state_ = State::kProbing;
  next_try_ = Deadline(kProbeTime);
}

uint64_t ActiveRail::Add(const RailRequest& request) {
  chain_.push_back(request);
  bytes_in_flight_ += request.bytes;
  return ++added_;
}

void ActiveRail::PostChain() {
  int64_t bytes = 0;
  for (const RailRequest& request : chain_) bytes += request.bytes;
  chains_.emplace_back(added_, bytes);
  rail_->Post(chain_);
  chain_.clear();
  room_ = rail_->room();
}

bool ActiveRail::Poll() {
  if (chains_.empty()) return false;
  const uint64_t before = completed_;
  absl::Status status = rail_->Poll(completed_);
  if (status.ok() && completed_ == before && state_ == State::kProbing && next_try_.passed())
    status = absl::UnavailableError("the peer's NIC does not answer");
  for (; !chains_.empty() && chains_.front().first <= completed_; chains_.pop_front())
    bytes_in_flight_ -= chains_.front().second;
  if (status.ok() && completed_ == before) return false;
  if (status.ok()) room_ = rail_->room();
  if (state_ == State::kProbing && status.ok()) {
    Log(LogLevel::kInfo, absl::StrCat(Describe(), " is up", has_been_up_ ? " again" : ""));
    state_ = State::kUp;
    has_been_up_ = true;
    pause_ = kFirstPause;
  } else if (state_ == State::kProbing) {
    GoDown(status);
  } else if (!status.ok()) {
    // A peer's NIC refuses memory that has just been deregistered, which is no fault of the rail's.
    Log(absl::IsPermissionDenied(status) ? LogLevel::kInfo : LogLevel::kWarning,
        absl::StrCat(Describe(), " has failed: ", status.message()));
    problem_ = status;
    Ask();
  }
  return true;
}

}  // namespace mori::net
