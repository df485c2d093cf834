// The thread that runs a peer's requests, for an endpoint without a NIC. It sleeps until one comes.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "mori/base/gate.h"
#include "mori/queue/proxy/carrier.h"
#include "mori/queue/proxy/regions.h"
#include "mori/queue/proxy/tcp_protocol.h"

namespace mori::queue {

// One thread at a time calls it.
class TcpResponder {
 public:
  explicit TcpResponder(std::shared_ptr<Regions> regions) : regions_(std::move(regions)) {}
  ~TcpResponder() { Stop(); }

  // It serves the first that presents the token, and then listens no more.
  absl::Status Start(Fd listener, const std::string& token, absl::Duration timeout);
  // Once it returns, the peer reaches no memory.
  void Stop();

  void WakeThrough(Control& control) { control_ = &control; }
  void Post(const QueueRequest& receive);
  // Reports the receives that have ended, and a request that it has refused.
  void Collect(Report& report);

 private:
  // The thread's. Each gives nothing or false once it is over.
  std::optional<MessageSocket> Admit(Gate gate);
  bool Sleep(std::vector<pollfd> entries) const;
  bool Serve(MessageSocket& peer);
  bool Reply(MessageSocket& peer);
  bool AwaitReceive(MessageSocket& peer);

  void Wake() const;
  QueueStatus Run(const Piece& piece);
  QueueStatus Deliver(const Piece& piece);
  void Fail(QueueStatus status, absl::string_view why = "");

  const std::shared_ptr<Regions> regions_;
  std::atomic<Control*> control_ = nullptr;
  Fd waker_;
  Answer answer_;  // that has not been sent
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::deque<QueueRequest> receives_;
  Report report_;
};

}  // namespace mori::queue
