#include "mori/queue/proxy/requester.h"

#include <algorithm>
#include <cstring>

#include "mori/base/status.h"

namespace mori::queue {
namespace {

// Over rails, each request is compared with those under way, so their number is limited.
constexpr uint64_t kMaxRequestsOnRails = 256;

bool Fetches(const QueueRequest& request) {
  return request.op == QueueOp::kRead || request.is_atomic();
}

// A write of an aligned word must arrive whole and after earlier ones, so that a kernel can wait
// for it.
net::OpCode CodeOf(const QueueRequest& request) {
  if (request.is_atomic()) return net::OpCode::kFetch;
  if (request.op == QueueOp::kRead) return net::OpCode::kGet;
  if (request.op == QueueOp::kSend) return net::OpCode::kSend;
  return request.bytes == 8 && request.remote.address % 8 == 0 ? net::OpCode::kStore
                                                               : net::OpCode::kPut;
}

// Whether a kernel may wait for these bytes, though they are no whole word.
bool IsShortSignal(const QueueRequest& request) {
  return request.op == QueueOp::kWriteInline && CodeOf(request) == net::OpCode::kPut;
}

// Whether some bytes would land on the source of later ones. Keys are random, so a request that has
// the same one on both sides stays within a region.
bool OverwritesItsSource(const QueueRequest& request) {
  const bool reads = request.op == QueueOp::kRead;
  const uint64_t ahead = reads ? request.local.address - request.remote.address
                               : request.remote.address - request.local.address;
  return (reads || request.op == QueueOp::kWrite) && request.local.key == request.remote.key &&
         ahead > 0 && std::cmp_less(ahead, request.bytes);
}

}  // namespace

Requester::Requester(net::Loop& loop, const net::RegionTable& regions,
                     const net::ConnectionOptions& options)
    : loop_(loop),
      regions_(regions),
      has_nics_(!options.nics.empty()),
      connection_(net::Connection::Create(loop, options)) {}

Requester::~Requester() {
  if (!word_) return;
  word_->staging->Finish();
  word_->staging->GiveBack(word_->slot);
}

void Requester::Fail(uint64_t number, QueueStatus status, absl::string_view why) {
  if (number >= failed_) return;
  failed_ = number;
  failure_ = status;
  cause_ = why;
}

void Requester::PostQuiet() {
  if (issued_ == (quiets_.empty() ? ended_ : quiets_.back().end)) return;
  connection_->Post({.code = net::OpCode::kQuiet});
  quiets_.push_back({connection_->posted(), issued_});
}

// Rails let a put or a get overtake earlier ops, so it waits for those whose order could show.
bool Requester::MustWait(const QueueRequest& request) const {
  if (!has_nics_ || net::IsSignal(CodeOf(request))) return false;
  if (issued_ - ended_ >= (IsShortSignal(request) ? 1 : kMaxRequestsOnRails)) return true;
  const auto precedes = [&](const QueueRequest& earlier) {
    return earlier.op == QueueOp::kSend ||
           (earlier.op != QueueOp::kRead &&
            earlier.remote.address < request.remote.At(request.bytes).address &&
            request.remote.address < earlier.remote.At(earlier.bytes).address);
  };
  return std::any_of(requests_.begin(), requests_.begin() + (issued_ - ended_), precedes);
}

// Gives a store the word at `op.local`, and returns false while that has to come from a GPU.
bool Requester::LoadWord(net::Op& op) {
  if (op.gpu != nullptr && !word_) {
    net::Staging* const staging = *loop_.StagingFor(op.gpu);  // made with the region
    char* const slot = staging->room() > 0 ? staging->Take() : nullptr;
    if (slot != nullptr) {
      staging->Copy(slot, op.local, op.bytes);
      word_ = {staging, slot, staging->ticket()};
    }
  }
  if (op.gpu != nullptr && !(word_ && word_->staging->IsDone(word_->ticket))) {
    const absl::Status& status = (*loop_.StagingFor(op.gpu))->status();
    if (!status.ok()) Fail(issued_, QueueStatus::kNicFault, status.message());
    return false;
  }
  std::memcpy(&op.operand, word_ ? word_->slot : op.local, sizeof(op.operand));
  if (word_) word_->staging->GiveBack(word_->slot);
  word_.reset();
  op.local = nullptr;
  op.gpu = nullptr;
  op.region = nullptr;
  return true;
}

bool Requester::Issue(const QueueRequest& request) {
  if (offset_ == 0) {
    // Over a socket, a quiet also keeps later ops behind what a GPU has yet to write.
    if (IsSlow(request) || IsShortSignal(request)) PostQuiet();
    if (MustWait(request)) return false;
  }
  const bool sends = request.op == QueueOp::kSend;
  net::Op op{
      .code = CodeOf(request),
      .atomic = request.op == QueueOp::kCompareSwap ? AtomicOp::kCompareSwap : AtomicOp::kAdd,
      .remote = {request.remote.key, (sends ? 0 : request.remote.address) + offset_},
      .bytes = std::min(request.bytes - offset_, net::kMaxOpBytes),
      .tag = issued_,
      .operand = sends ? request.bytes : request.operand,
      .expected = request.expected};
  if (request.op == QueueOp::kWriteInline) {
    op.local = reinterpret_cast<char*>(const_cast<uint64_t*>(&request.operand));
  } else if (request.bytes > 0) {
    using enum net::RegionTable::Use;
    const net::Place place = regions_.Find({request.local.key, request.local.address},
                                           request.bytes, Fetches(request) ? kOwnWrite : kOwnRead);
    if (place.verdict != net::Verdict::kDone) {
      Fail(issued_, QueueStatus::kLocalAccess);
    } else if (OverwritesItsSource(request)) {
      Fail(issued_, QueueStatus::kBadRequest, "a request's source and destination overlap");
    }
    if (failed_ == issued_) return false;
    op.local = place.data + offset_;
    op.region = place.region;
    op.gpu = place.region->gpu();
  }
  if (op.code == net::OpCode::kStore && !LoadWord(op)) return false;
  if (op.bytes > 0 || sends) connection_->Post(op);
  offset_ = offset_ + op.bytes == request.bytes ? 0 : offset_ + op.bytes;
  if (offset_ == 0) ++issued_;
  return true;
}

absl::StatusOr<net::Pace> Requester::Progress(Report& report) {
  while (issued_ < std::min(failed_, ended_ + requests_.size()) && !connection_->full() &&
         Issue(At(issued_))) {
    report.moved = true;
  }
  PostQuiet();
  absl::StatusOr<net::Pace> pace = connection_->Progress(net::kLongSlice);
  for (const net::Refusal& refusal : connection_->TakeRefusals()) {
    if (refusal.tag - ended_ >= requests_.size()) {
      pace = InvalidArgument("it has refused a request that is not under way");
    } else if (refusal.verdict > net::Verdict::kAfterRefusal) {
      Fail(refusal.tag, QueueStatus::kFlushed, "a rail has failed in the middle of a request");
    } else {
      const bool sends = At(refusal.tag).op == QueueOp::kSend;
      Fail(refusal.tag, sends ? QueueStatus::kRefused : QueueStatus::kRemoteAccess);
    }
  }
  for (; !quiets_.empty() && quiets_.front().op <= connection_->completed(); quiets_.pop_front()) {
    for (; ended_ < std::min(quiets_.front().end, failed_); ++ended_, ++report.sends)
      requests_.pop_front();
  }
  if (ended_ == failed_) report.Fail(failure_, cause_);
  return pace;
}

void Requester::Withdraw(const net::Region& region) {
  connection_->Withdraw(region);
  if (word_) word_->staging->Finish();
  for (uint64_t number = ended_; number < issued_; ++number) {
    if (Fetches(At(number)) && At(number).local.key == region.start().key)
      return Fail(number, QueueStatus::kLocalAccess);
  }
}

}  // namespace mori::queue
