// A NIC in software, for one queue pair. It runs what kernels post in the mlx5 or the bnxt
// format, and has a TCP carrier move the bytes.
#pragma once

#include <deque>

#include "mori/queue/proxy/carrier.h"
#include "mori/queue/proxy/network.h"
#include "mori/queue/tests/soft_queue.h"

namespace mori::testing {

class SoftNic final : net::Task {
 public:
  struct Options {
    ProviderType provider;
    uint32_t number;  // the queue pair's number
    int send_depth;
    int receive_depth;
  };

  // The rings are in host memory that the kernels of `device` reach.
  static absl::StatusOr<std::unique_ptr<SoftNic>> Start(
      Device& device, const std::shared_ptr<queue::Network>& network, const Options& options);
  ~SoftNic() override;

  const queue::Rings& sends() const { return sends_.rings; }
  const queue::Rings& receives() const { return receives_.rings; }
  queue::EndpointConnection& connection() const { return *carrier_; }

  // Sets the NIC to work. Unlike a real one, it wakes a CPU's kernels, which keeps the tests quick.
  void Run(queue::Control& control);

 private:
  struct Queue {
    void TakeInto(std::vector<QueueRequest>& requests);
    void End(QueueStatus status, uint32_t bytes = 0);
    // Ends all requests that are under way. The first gets `cause`, and the rest are flushed.
    void EndAll(QueueStatus cause);

    queue::Rings rings;
    uint32_t depth = 0;
    std::unique_ptr<SoftQueue> format;
    std::deque<bool> signaled;  // whether each request under way is signaled
    uint64_t ended = 0;
    uint64_t tail = 0;
    bool failed = false;
  };

  explicit SoftNic(std::shared_ptr<net::Loop> loop) : loop_(std::move(loop)) {}
  void LayOut(const Options& options);
  void Watch(net::Poller& poller) override { carrier_->Watch(poller); }
  net::Pace Progress(int64_t slice) override;

  const std::shared_ptr<net::Loop> loop_;
  Memory memory_;
  Queue sends_;
  Queue receives_;
  std::unique_ptr<queue::Carrier> carrier_;
  queue::Report report_;
  queue::Control* control_ = nullptr;
};

}  // namespace mori::testing
