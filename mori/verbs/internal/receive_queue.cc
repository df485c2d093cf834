#include "mori/verbs/internal/receive_queue.h"

#include <endian.h>

namespace mori::verbs {

ReceiveQueue::ReceiveQueue(Poller& poller, QueuePair& pair)
    : poller_(poller),
      pair_(pair),
      depth_(pair.sizes().max_recv_wr),
      pieces_(static_cast<int>(pair.sizes().max_recv_sge)),
      chain_(kChain + 1),
      lists_(size_t{kChain} * pieces_ + 1) {
  receives_.Reserve(depth_);
}

absl::Status ReceiveQueue::Attach() {
  MORI_ASSIGN_OR_RETURN(tag_, poller_.Add(this, static_cast<int>(depth_)));
  return absl::OkStatus();
}

void ReceiveQueue::Add(const RdmaRequest& request) {
  const AddressMap* const map = request.local.map;
  receives_.Push({request.id, map == nullptr ? nullptr : map->shared_from_this(),
                  request.local.offset, request.bytes});
}

bool ReceiveQueue::CanPost(size_t index) {
  return index < receives_.size() && index < depth_ &&
         (index == 0 || receives_[index - 1].bytes < pair_.max_message_bytes());
}

void ReceiveQueue::PostWaiting() {
  while (pair_.connected() && pair_.failure().ok() && CanPost(posted_)) {
    size_t count = 0;
    for (; count < kChain && CanPost(posted_ + count); ++count) {
      const Receive& receive = receives_[posted_ + count];
      ibv_sge* const list = &lists_[count * pieces_];
      const int64_t bytes = std::min(receive.bytes - receive.received, pair_.max_message_bytes());
      const Gathered gathered =
          Gather(receive.map.get(), receive.offset + receive.received, bytes, pieces_, list);
      if (gathered.bytes < bytes)  // the receive was checked before the peer's limit was known
        pair_.Fail(InvalidArgument("a receive has too many pieces for ", pair_.peer()));
      chain_[count] = {tag_, &chain_[count + 1], list, gathered.pieces};
    }
    chain_[count - 1].next = nullptr;
    ibv_recv_wr* refused = chain_.data();
    const int error = ibv_post_recv(pair_.get(), chain_.data(), &refused);
    posted_ += error == 0 ? count : refused == nullptr ? 0 : refused - chain_.data();
    if (error != 0) {
      pair_.Fail(absl::InternalError(
          VerbsError(absl::StrCat("posting a receive from ", pair_.peer()), error).message()));
    }
  }
  while (!pair_.failure().ok() && posted_ == 0 && !receives_.empty())
    Report(pair_.Abandoned(RdmaOp::kReceive, receives_[0].bytes));
}

// Receives complete in the order in which they were posted.
void ReceiveQueue::Complete(const ibv_wc& entry) {
  --posted_;
  Receive& receive = receives_[0];
  if (entry.status != IBV_WC_SUCCESS) {
    Report(pair_.Blame(entry, RdmaOp::kReceive, receive.bytes));
  } else if (entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
    Report(absl::OkStatus(), be32toh(entry.imm_data));
  } else {
    receive.received += entry.byte_len;
    std::optional<uint32_t> immediate;
    if ((entry.wc_flags & IBV_WC_WITH_IMM) != 0) immediate = be32toh(entry.imm_data);
    if (immediate != kMoreFollows || entry.byte_len != pair_.max_message_bytes()) {
      Report(absl::OkStatus(), immediate);
    } else if (receive.received == receive.bytes) {
      Report(pair_.Blame({.status = IBV_WC_LOC_LEN_ERR}, RdmaOp::kReceive, receive.bytes));
    }
  }
  Flush();
}

void ReceiveQueue::Report(absl::Status status, std::optional<uint32_t> immediate) {
  const Receive receive = receives_.Pop();
  RdmaCompletion& completion = poller_.Deliver(receive.id, RdmaOp::kReceive, pair_.handle().number);
  completion.bytes = status.ok() ? receive.received : 0;
  completion.immediate = immediate;
  completion.status = std::move(status);
}

}  // namespace mori::verbs
