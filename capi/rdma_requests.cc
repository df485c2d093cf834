// Posting RDMA requests and polling for their completions.
#include <forward_list>
#include <span>
#include <vector>

#include "capi/rdma.h"

using mori::RdmaCompletion;
using mori::RdmaOp;
using mori::RdmaRequest;
using mori::capi::CheckArray;

namespace {

// Borrows this thread's array, so that a call allocates only if it is the thread's longest so far.
// An interrupt check that calls in meanwhile gets another array.
template <class T>
class Scratch {
 public:
  explicit Scratch(size_t length) : own_(std::move(spare_)), length_(length) {
    if (own_.size() < length) own_.resize(length);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { spare_ = std::move(own_); }

  std::span<T> span() { return {own_.data(), length_}; }

 private:
  static inline thread_local std::vector<T> spare_;
  std::vector<T> own_;
  size_t length_;
};

// The error messages that the completions of this thread's last poll point to.
thread_local std::forward_list<std::string> messages;

// The waits of the verbs layer end by themselves when they are interrupted.
mori_status CallAndAwaitNic(mori::capi::Work work) {
  return mori::capi::CallInterruptibly([] {}, work);
}

absl::Status ReadRequest(const mori_rdma_request* array, int64_t index, int64_t each,
                         RdmaRequest& request) {
  mori_rdma_request own{};
  MORI_RETURN_IF_ERROR(mori::capi::CopyElementIn("it", array, index, each, &own, sizeof(own)));
  MORI_ASSIGN_OR_RETURN(const RdmaOp op,
                        mori::capi::ConstantOf("op", own.op, RdmaOp::kCompareSwap));
  MORI_RETURN_IF_ERROR(
      mori::capi::CheckFlags(own.flags, MORI_RDMA_REQUEST_UNSIGNALED | MORI_RDMA_REQUEST_FENCED));
  if (own.reserved != 0)
    return mori::InvalidArgument("reserved is ", own.reserved, ", but must be zero");
  const bool atomic = op == RdmaOp::kFetchAdd || op == RdmaOp::kCompareSwap;
  if (atomic && own.bytes != 0 && own.bytes != 8)
    return mori::InvalidArgument("it has ", own.bytes, " bytes, but an atomic has 8");
  request = {.op = op,
             .bytes = own.bytes,
             .inline_data = own.inline_data,
             .operand = own.operand,
             .expected = own.expected,
             .immediate = own.immediate,
             .signaled = (own.flags & MORI_RDMA_REQUEST_UNSIGNALED) == 0,
             .fenced = (own.flags & MORI_RDMA_REQUEST_FENCED) != 0,
             .id = own.id};
  if (own.local != nullptr) request.local = own.local->region.At(own.local_offset);
  if (own.remote != nullptr) request.remote = own.remote->region.At(own.remote_offset);
  return absl::OkStatus();
}

mori_rdma_completion Describe(const RdmaCompletion& own) {
  const bool ok = own.status.ok();
  return {.id = own.id,
          .status = mori::capi::CodeOf(own.status.code()),
          .op = static_cast<mori_rdma_op>(own.op),
          .message = ok ? "" : messages.emplace_front(own.status.message()).c_str(),
          .bytes = own.bytes,
          .endpoint = own.endpoint,
          .flags = own.immediate ? MORI_RDMA_COMPLETION_IMMEDIATE : 0U,
          .immediate = own.immediate.value_or(0)};
}

}  // namespace

mori_status mori_rdma_endpoint_post(mori_rdma_endpoint* endpoint, const mori_rdma_request* requests,
                                    int64_t length, int64_t each) {
  return CallAndAwaitNic([&] {
    MORI_REQUIRE(endpoint);
    MORI_RETURN_IF_ERROR(CheckArray("requests", requests, length, each));
    Scratch<RdmaRequest> own(length);
    for (int64_t i = 0; i < length; ++i) {
      if (const absl::Status status = ReadRequest(requests, i, each, own.span()[i]); !status.ok())
        return mori::Annotate(status, absl::StrCat("request ", i));
    }
    return endpoint->endpoint.Post(own.span());
  });
}

mori_status mori_rdma_endpoint_execute(mori_rdma_endpoint* endpoint,
                                       const mori_rdma_request* request, int64_t each) {
  return CallAndAwaitNic([&] {
    MORI_REQUIRE(endpoint);
    MORI_RETURN_IF_ERROR(CheckArray("request", request, 1, each));
    RdmaRequest own;
    if (const absl::Status status = ReadRequest(request, 0, each, own); !status.ok())
      return mori::Annotate(status, "the request");
    return endpoint->endpoint.Execute(own);
  });
}

mori_status mori_rdma_queue_poll(mori_rdma_queue* queue, mori_rdma_completion* completions,
                                 int64_t length, int64_t each, int64_t timeout_ms, int64_t* count) {
  return CallAndAwaitNic([&] {
    MORI_REQUIRE(queue);
    MORI_REQUIRE(count);
    MORI_RETURN_IF_ERROR(CheckArray("completions", completions, length, each));
    if (length == 0) return mori::InvalidArgument("length is 0, so no completion would fit");
    Scratch<RdmaCompletion> own(length);
    MORI_ASSIGN_OR_RETURN(const int taken,
                          timeout_ms == 0
                              ? queue->queue.Poll(own.span())
                              : queue->queue.Wait(own.span(), absl::Milliseconds(timeout_ms)));
    messages.clear();
    for (int i = 0; i < taken; ++i) {
      const mori_rdma_completion completion = Describe(own.span()[i]);
      mori::capi::CopyElementOut(&completion, sizeof(completion), completions, i, each);
    }
    *count = taken;
    return absl::OkStatus();
  });
}
