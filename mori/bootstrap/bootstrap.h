// How ranks first find each other. A communicator uses its bootstrap only while it is being made.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace mori {

// One rank's end of a bootstrap. Not thread-safe. After an error, every rank needs a new Bootstrap.
class Bootstrap {
 public:
  static constexpr size_t kMaxBytes = 8 << 10;

  virtual ~Bootstrap() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // A secret that all ranks have, from which they derive their others, so that none is gathered. It
  // is empty if the allgather itself is trusted with secrets.
  const std::string& secret() const { return secret_; }

  // Collective. Returns every rank's bytes, of which each may give up to kMaxBytes.
  absl::StatusOr<std::vector<std::string>> AllGather(absl::string_view bytes,
                                                     absl::Duration timeout);
  absl::Status Barrier(absl::Duration timeout) { return AllGather("", timeout).status(); }

 protected:
  Bootstrap(int rank, int size, std::string secret = {})
      : rank_(rank), size_(size), secret_(std::move(secret)) {}

  static absl::Status CheckRank(int rank, int size);

 private:
  virtual absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                          absl::Duration timeout) = 0;

  int rank_;
  int size_;
  std::string secret_;
};

// Fills `all` with the `bytes` bytes of each rank, in rank order, like MPI_Allgather. mori cannot
// interrupt it, so it should have a time limit of its own.
using AllGatherCallback = std::function<absl::Status(const void* mine, void* all, size_t bytes)>;

// A bootstrap over an allgather that the caller supplies.
absl::StatusOr<std::unique_ptr<Bootstrap>> CallbackBootstrap(int rank, int size,
                                                             AllGatherCallback all_gather);

// Bootstraps for `size` ranks that are threads of this process, one for each rank.
absl::StatusOr<std::vector<std::unique_ptr<Bootstrap>>> ThreadBootstraps(int size);

// Starts a meeting point in this process, and returns its id: printable text, and a secret. The
// process need not be a rank, but must live until the ranks have met. An id serves one meeting.
absl::StatusOr<std::string> NewUniqueId();

// A bootstrap through the meeting point that `id`, from NewUniqueId(), names.
absl::StatusOr<std::unique_ptr<Bootstrap>> UniqueIdBootstrap(absl::string_view id, int rank,
                                                             int size);

// A bootstrap from what a launcher put in the environment (docs/settings.md). Without a launcher,
// the job has a single rank.
absl::StatusOr<std::unique_ptr<Bootstrap>> EnvironmentBootstrap();

}  // namespace mori
