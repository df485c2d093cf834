#include "mori/transport/rail.h"

#include "mori/base/log.h"

namespace mori::transport {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(250);
constexpr absl::Duration kLongestPause = absl::Seconds(8);
constexpr int64_t kWindowBytes = 4 << 20;
constexpr int kChunkPieces = 31;  // with the read after them, one doorbell

}  // namespace

Rail::Rail(int number, const Nic& nic, int own_nic, int peer_nic, int depth,
           ControlSender send_control)
    : number_(number),
      nic_(nic),
      own_nic_(own_nic),
      peer_nic_(peer_nic),
      depth_(depth),
      send_control_(std::move(send_control)),
      pause_(kFirstPause) {}

void Rail::Ask() {
  endpoint_.reset();
  bytes_in_flight_ = 0;
  const absl::Status status = [&]() -> absl::Status {
    if (scratch_region_.size() == 0) {
      MORI_ASSIGN_OR_RETURN(scratch_region_, nic_.context.RegisterRdmaMemoryRegion(
                                                 scratch_.get(), 1, {RdmaAccess::kLocal}));
    }
    MORI_ASSIGN_OR_RETURN(endpoint_, nic_.context.CreateRdmaEndpoint({.port = nic_.port,
                                                                      .send_depth = depth_,
                                                                      .receive_depth = 1,
                                                                      .pieces = 2,
                                                                      .inline_bytes = 0}));
    depth_ = endpoint_->room();
    return absl::OkStatus();
  }();
  if (!status.ok()) problem_ = status;
  send_control_(WireWriter()
                    .Int(number_)
                    .Int(peer_nic_)
                    .String(endpoint_ ? endpoint_->handle().Serialize() : "")
                    .Take());
  state_ = State::kAsking;
}

void Rail::GoDown(absl::Status problem) {
  endpoint_.reset();
  problem_ = std::move(problem);
  state_ = State::kDown;
  next_try_ = Deadline(pause_);
  pause_ = std::min(2 * pause_, kLongestPause);
}

void Rail::Revive() {
  if (state_ == State::kDown && next_try_.passed()) Ask();
}

absl::Status Rail::Answer(const std::string& handle, const std::string& problem,
                          std::deque<Chunk>& lost) {
  if (state_ != State::kAsking) return InvalidArgument("an answer about a rail was not asked for");
  lost.insert(lost.end(), chunks_.begin(), chunks_.end());
  chunks_.clear();
  const absl::Status status = [&]() -> absl::Status {
    if (!endpoint_) return problem_;
    if (handle.empty())
      return absl::UnavailableError(absl::StrCat("the peer says ", Quoted(problem)));
    MORI_ASSIGN_OR_RETURN(const RdmaEndpointHandle peer, RdmaEndpointHandle::Parse(handle));
    MORI_RETURN_IF_ERROR(nic_.context.ConnectEndpoint(*endpoint_, peer));
    return endpoint_->Post({.op = RdmaOp::kWrite});
  }();
  state_ = State::kProbing;
  if (!status.ok()) GoDown(status);
  return absl::OkStatus();
}

absl::Status Rail::Collect(std::vector<Chunk>& done) {
  RdmaCompletion completions[16];
  while (endpoint_ && (state_ == State::kProbing || !chunks_.empty()) && state_ != State::kAsking) {
    MORI_ASSIGN_OR_RETURN(const int count, endpoint_->completion_queue().Poll(completions));
    if (count == 0) break;
    for (const RdmaCompletion& completion : std::span(completions, count)) {
      const absl::Status& status = completion.status;
      if (state_ == State::kProbing) {
        if (!problem_.ok() && status.ok())
          Log(LogLevel::kInfo, absl::StrCat(nic_.context.info().name, " is in use again"));
        state_ = State::kUp;
        status.ok() ? void(pause_ = kFirstPause) : GoDown(status);
      } else if (status.ok()) {
        bytes_in_flight_ -= chunks_.front().bytes;
        done.push_back(std::move(chunks_.front()));
        chunks_.pop_front();
      } else {
        if (!absl::IsUnavailable(status)) return status;
        Log(LogLevel::kWarning, absl::StrCat("a rail of ", nic_.context.info().name,
                                             " has failed: ", status.message()));
        problem_ = status;
        Ask();
        break;
      }
    }
  }
  return absl::OkStatus();
}

int Rail::room() const {
  if (state_ != State::kUp || bytes_in_flight_ >= kWindowBytes) return 0;
  // Half of the queue at a time keeps the other half busy.
  const int pieces = std::clamp(depth_ / 2 - 1, 1, kChunkPieces);
  return endpoint_->room() > pieces ? pieces : 0;
}

absl::Status Rail::Post(Chunk chunk, std::vector<RdmaRequest>& requests) {
  // A write is acknowledged when the peer's NIC has it. A read behind it is answered only when the
  // bytes are in the peer's memory.
  if (requests.back().op == RdmaOp::kWrite)
    requests.push_back({RdmaOp::kRead, scratch_region_.At(0), requests.back().remote, 1});
  requests.back().signaled = true;
  bytes_in_flight_ += chunk.bytes;
  chunks_.push_back(std::move(chunk));
  // If the endpoint has just failed, an earlier chunk's completion says so.
  const absl::Status status = endpoint_->Post(requests);
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

void Rail::AddPollEntry(std::vector<pollfd>& entries) const {
  if (!endpoint_ || (state_ != State::kProbing && (state_ != State::kUp || chunks_.empty())))
    return;
  entries.push_back({.fd = endpoint_->completion_queue().Arm().value_or(-1), .events = POLLIN});
}

}  // namespace mori::transport
