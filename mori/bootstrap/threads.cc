// The bootstrap among the threads of one process.
#include <condition_variable>

#include "mori/base/deadline.h"
#include "mori/base/interrupt.h"
#include "mori/base/mutex.h"
#include "mori/base/status.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/rounds.h"

namespace mori {
namespace {

struct SharedState {
  explicit SharedState(int size) : rounds(size) {}

  Mutex mutex;
  std::condition_variable changed;
  Rounds<std::string> rounds ABSL_GUARDED_BY(mutex);
  int64_t completed ABSL_GUARDED_BY(mutex) = 0;
  // The result of the last round. The next round cannot end before every rank has taken its copy.
  std::vector<std::string> result ABSL_GUARDED_BY(mutex);
  std::optional<RankError> error ABSL_GUARDED_BY(mutex);
};

class Threads final : public Bootstrap {
 public:
  using Bootstrap::CheckRank;

  Threads(int rank, int size, std::shared_ptr<SharedState> shared)
      : Bootstrap(rank, size), shared_(std::move(shared)) {}

  ~Threads() override {
    const MutexLock lock(shared_->mutex);
    shared_->rounds.Leave(rank());
    shared_->changed.notify_all();
  }

 private:
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                  absl::Duration timeout) override {
    SharedState& shared = *shared_;
    MutexLock lock(shared.mutex);
    if (shared.error) return shared.error->ToStatus();
    const int64_t round = shared.completed;
    shared.rounds.Add(rank(), std::string(bytes));
    const Deadline deadline(timeout);
    const auto over = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(shared.mutex) {
      return shared.completed > round || shared.error || shared.rounds.Decided();
    };
    for (bool asked = false; !asked && !deadline.passed();) {
      if (shared.changed.wait_for(lock, Interrupt::kInterval, over)) break;
      lock.Unlock();
      asked = Interrupt::Asked();
      lock.Lock();
      if (asked && !over()) shared.error = LostRank(rank(), "was interrupted before the ranks met");
    }
    if (shared.completed > round) return shared.result;
    shared.changed.notify_all();
    if (const std::optional<int> missing = shared.rounds.Missing(); missing && !shared.error) {
      shared.error = shared.rounds.HasLeft(*missing)
                         ? LostRank(*missing, "left before the ranks met")
                         : LateRank(*missing, timeout);
    }
    if (shared.error) return shared.error->ToStatus();
    ++shared.completed;
    return shared.result = shared.rounds.Take();
  }

  std::shared_ptr<SharedState> shared_;
};

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<Bootstrap>>> ThreadBootstraps(int size) {
  MORI_RETURN_IF_ERROR(Threads::CheckRank(0, size));
  const auto shared = std::make_shared<SharedState>(size);
  std::vector<std::unique_ptr<Bootstrap>> ends(size);
  for (int rank = 0; rank < size; ++rank)
    ends[rank] = std::make_unique<Threads>(rank, size, shared);
  return ends;
}

}  // namespace mori
