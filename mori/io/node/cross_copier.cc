#include "mori/io/node/cross_copier.h"

#include <sys/uio.h>

#include <array>
#include <climits>

#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/device/thread_pool.h"

namespace mori::io {
namespace {

// The fewest bytes to give to the helper thread. A shorter copy ends before that has woken.
constexpr int64_t kLeastShare = 256 << 10;

// What one system call copies.
class Share {
 public:
  void Take(Cursor& cursor, const Part* part, char* address, int64_t most) {
    for (; cursor.part() == part && bytes_ < most && pieces_ < IOV_MAX; ++pieces_) {
      const Piece piece = cursor.Take(most - bytes_);
      here_[pieces_] = {part->local->data() + piece.local, static_cast<size_t>(piece.bytes)};
      there_[pieces_] = {address + piece.remote, static_cast<size_t>(piece.bytes)};
      bytes_ += piece.bytes;
    }
  }

  void Copy(pid_t process, Op op) {
    const auto call = op == Op::kWrite ? process_vm_writev : process_vm_readv;
    const ssize_t copied = call(process, here_, pieces_, there_, pieces_, 0);
    if (copied == bytes_) return;
    if (copied < 0 && errno == ESRCH) {
      status_ = absl::UnavailableError("its process has ended");
    } else {
      status_ = absl::FailedPreconditionError(
          copied < 0 && errno != EFAULT ? SystemError("copying between processes").message()
                                        : "registered memory is no longer mapped, or is constant");
    }
  }

  int64_t bytes() const { return bytes_; }
  int pieces() const { return pieces_; }
  const absl::Status& status() const { return status_; }

 private:
  iovec here_[IOV_MAX];
  iovec there_[IOV_MAX];
  int pieces_ = 0;
  int64_t bytes_ = 0;
  absl::Status status_;
};

// The calling thread's helper, or null. Only a loop's thread makes copies that are long enough.
ThreadPool* Helper() {
  static thread_local const std::unique_ptr<ThreadPool> kPool =
      HasOneCore() ? nullptr : ThreadPool::Start(2).value_or(nullptr);
  return kPool.get();
}

}  // namespace

absl::Status CrossCopier::Probe(void* address) const {
  char byte = 0;
  const iovec here{&byte, 1};
  const iovec there{address, 1};
  if (process_vm_readv(process_, &here, 1, &there, 1, 0) == 1) return absl::OkStatus();
  return SystemError("cross-memory attach is unavailable");
}

absl::StatusOr<CrossCopier::Copied> CrossCopier::Copy(Work& work, char* address,
                                                      int64_t most) const {
  const Part* const part = work.cursor.part();
  std::array<Share, 2> shares;
  const int64_t half = std::max(std::min(most, work.plan->bytes) / 2, std::min(most, kLeastShare));
  shares[0].Take(work.cursor, part, address, half);
  shares[1].Take(work.cursor, part, address, most - half);
  const auto copy = [&](int i) { shares[i].Copy(process_, work.plan->op); };
  if (shares[1].bytes() >= kLeastShare && Helper() != nullptr) {
    Helper()->Run(2, copy);
  } else {
    copy(0);
    if (shares[1].bytes() > 0) copy(1);
  }
  Copied copied;
  for (const Share& share : shares) {
    if (absl::IsUnavailable(share.status())) return share.status();
    work.status.Update(share.status());
    copied.bytes += share.bytes();
    copied.pieces += share.pieces();
  }
  return copied;
}

}  // namespace mori::io
