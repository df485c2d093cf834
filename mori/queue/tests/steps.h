// Shorthand for the steps of a ScriptKernel. Side 0 posts requests, and side 1 receives.
#pragma once

#include "mori/queue/tests/kernels.h"

namespace mori::testing {

constexpr int64_t Is(QueueStatus status) { return static_cast<int>(status); }
inline constexpr int64_t kOk = Is(QueueStatus::kOk);

inline ScriptKernel::Step Post(const QueueRequest& request) {
  return {ScriptKernel::Call::kPost, 0, request};
}
inline ScriptKernel::Step Poll(uint64_t ticket) {
  return {.call = ScriptKernel::Call::kPoll, .number = ticket};
}
inline ScriptKernel::Step Receive(QueueAddress local, int64_t bytes) {
  return {ScriptKernel::Call::kPost, 1, {QueueOp::kReceive, local, {}, bytes}};
}
inline ScriptKernel::Step PollReceive(uint64_t ticket) {
  return {ScriptKernel::Call::kPollReceive, 1, {}, ticket};
}
inline ScriptKernel::Step AwaitSignal(const uint64_t* word, uint64_t value) {
  return {ScriptKernel::Call::kSignal, 1, {}, value, word};
}

}  // namespace mori::testing
