// Turns an endpoint's requests into a connection's ops, in the order that docs/queues.md promises.
#pragma once

#include <deque>
#include <optional>

#include "mori/net/connection.h"
#include "mori/queue/proxy/carrier.h"

namespace mori::queue {

// All calls need the loop's lock, the destructor too. Requests count from 0, and a request's number
// is its ops' tag.
class Requester {
 public:
  // The local bytes of requests are in `regions`.
  Requester(net::Loop& loop, const net::RegionTable& regions,
            const net::ConnectionOptions& options);
  Requester(const Requester&) = delete;
  Requester& operator=(const Requester&) = delete;
  ~Requester();

  net::Connection& connection() const { return *connection_; }

  // Queues any request but a receive.
  void Add(const QueueRequest& request) { requests_.push_back(request); }
  // Reports the requests that have taken effect, and the first that has failed. An error is the
  // connection's.
  absl::StatusOr<net::Pace> Progress(Report& report);
  // Fails the reads and atomics that were to write to `region`.
  void Withdraw(const net::Region& region);

 private:
  // The requests before `end` have taken effect once the op with the number `op` is complete.
  struct Quiet {
    uint64_t op;
    uint64_t end;
  };
  // The word of an 8-byte write, on its way from a GPU.
  struct StagedWord {
    net::Staging* staging;
    char* slot;
    uint64_t ticket;
  };

  const QueueRequest& At(uint64_t number) const { return requests_[number - ended_]; }
  // Posts one op of the next request, unless that has to wait or has failed.
  bool Issue(const QueueRequest& request);
  bool MustWait(const QueueRequest& request) const;
  bool LoadWord(net::Op& op);
  void PostQuiet();
  void Fail(uint64_t number, QueueStatus status, absl::string_view why = "");

  net::Loop& loop_;
  const net::RegionTable& regions_;
  const bool has_nics_;
  std::deque<QueueRequest> requests_;  // that have not ended
  uint64_t ended_ = 0;
  uint64_t issued_ = 0;
  int64_t offset_ = 0;  // how much of the next request has been issued
  std::deque<Quiet> quiets_;
  std::optional<StagedWord> word_;
  // The first request that has failed. It is reported once those before it have ended.
  uint64_t failed_ = UINT64_MAX;
  QueueStatus failure_{};
  std::string cause_;
  const std::unique_ptr<net::Connection> connection_;  // last, as its ops point into `requests_`
};

}  // namespace mori::queue
