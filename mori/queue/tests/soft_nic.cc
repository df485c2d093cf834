#include "mori/queue/tests/soft_nic.h"

#include <bit>
#include <cstring>

#include "gtest/gtest.h"
#include "mori/base/status.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/queue/proxy/net_carrier.h"

namespace mori::testing {

absl::StatusOr<std::unique_ptr<SoftNic>> SoftNic::Start(
    Device& device, const std::shared_ptr<queue::Network>& network, const Options& options) {
  MORI_RETURN_IF_ERROR(
      CheckRange("depth", Max(options.send_depth, options.receive_depth), 1, 2048));
  std::unique_ptr<SoftNic> nic(new SoftNic(network->loop()));
  MORI_ASSIGN_OR_RETURN(nic->memory_, device.AllocateStaging());
  MORI_ASSIGN_OR_RETURN(
      nic->carrier_,
      queue::NewNetCarrier(network, {.on_gpu = &device, .timeout = absl::Minutes(1)}));
  nic->LayOut(options);
  return nic;
}

SoftNic::~SoftNic() {
  if (carrier_ != nullptr) carrier_->Abort();
  const std::scoped_lock lock(*loop_);
  loop_->Remove(*this);
}

void SoftNic::Run(queue::Control& control) {
  const std::scoped_lock lock(*loop_);
  control_ = &control;
  carrier_->WakeThrough(control);
  loop_->Add(*this);
}

void SoftNic::LayOut(const Options& options) {
  char* next = memory_.get();
  const auto take = [&](uint64_t bytes) {
    std::memset(next, 0, bytes);
    return std::exchange(next, next + RoundUp<uint64_t>(bytes, 128));
  };
  const auto ring = [&](uint32_t least, uint32_t stride, uint32_t number) {
    const uint32_t size = std::bit_ceil(least);
    return queue::EntryRing{take(uint64_t{size} * stride), size, stride, number};
  };
  const bool mlx5 = options.provider == ProviderType::kMlx5;
  auto* const records = reinterpret_cast<uint32_t*>(take(8));
  for (Queue* const side : {&sends_, &receives_}) {
    queue::Rings& rings = side->rings;
    rings.receives = side == &receives_;
    side->depth = rings.receives ? options.receive_depth : options.send_depth;
    const uint32_t completions = 2 * options.number + (rings.receives ? 1 : 0);
    rings.completions = ring(side->depth + 1, mlx5 ? 64 : 32, completions);
    if (mlx5) {
      rings.work = ring(side->depth, rings.receives ? 16 : 64, options.number);
      rings.work.record = records + (rings.receives ? 0 : 1);
      if (!rings.receives) rings.work.doorbell = reinterpret_cast<uint64_t*>(take(8));
      rings.completions.record = reinterpret_cast<uint32_t*>(take(4));
    } else {
      // Queue pairs take turns as a newer chip and an older one. bnxt keeps an entry free.
      const bool newer = options.number % 2 == 0;
      rings.work = ring(side->depth + 1, 48, options.number);
      rings.work.doorbell = reinterpret_cast<uint64_t*>(take(8));
      rings.completions.doorbell = reinterpret_cast<uint64_t*>(take(8));
      // Small packets, whose numbers soon wrap.
      rings.table = {.entries = reinterpret_cast<uint64_t*>(take(uint64_t{48} * rings.work.size)),
                     .by_message = newer,
                     .mtu_shift = 4,
                     .first_packet = 0xffffe0};
    }
    side->format = mlx5 ? NewSoftMlx5Queue(rings) : NewSoftBnxtQueue(rings);
  }
}

net::Pace SoftNic::Progress(int64_t /*slice*/) {
  std::vector<QueueRequest> requests;
  receives_.TakeInto(requests);
  sends_.TakeInto(requests);
  if (report_.failure == QueueStatus::kOk) {
    if (!requests.empty()) carrier_->Start(requests, report_);
    carrier_->Poll(report_);
    if (report_.failure != QueueStatus::kOk) carrier_->Close();
  }
  const uint64_t tails = sends_.tail + receives_.tail;
  for (; report_.sends > 0; --report_.sends) sends_.End(QueueStatus::kOk);
  for (const uint32_t bytes : std::exchange(report_.receives, {}))
    receives_.End(QueueStatus::kOk, bytes);
  if (report_.failure != QueueStatus::kOk) {
    sends_.EndAll(report_.failure);
    receives_.EndAll(report_.failure);
  }
  if (sends_.tail + receives_.tail != tails) CpuLane::Wake(&control_->waiters);
  return std::exchange(report_.moved, false) || !requests.empty() ? net::Pace::kMoving
                                                                  : net::Pace::kPolling;
}

void SoftNic::Queue::TakeInto(std::vector<QueueRequest>& requests) {
  const uint64_t published = format->Published();
  ASSERT_LE(published - ended, depth) << "more requests are under way than the queue holds";
  while (ended + signaled.size() < published) {
    const SoftRequest next = format->Parse(ended + signaled.size());
    requests.push_back(next.request);
    signaled.push_back(next.signaled);
  }
}

void SoftNic::Queue::End(QueueStatus status, uint32_t bytes) {
  if (signaled.front() || status != QueueStatus::kOk) {
    EXPECT_LT(tail - format->Acknowledged(), rings.completions.size - 1)
        << "the completion queue overflows";
    format->Complete(tail++, ended, status, bytes);
  }
  signaled.pop_front();
  ++ended;
}

void SoftNic::Queue::EndAll(QueueStatus cause) {
  while (!signaled.empty()) End(std::exchange(failed, true) ? QueueStatus::kFlushed : cause);
}

}  // namespace mori::testing
