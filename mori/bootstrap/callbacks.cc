// The bootstrap over an allgather that the caller supplies.
#include <algorithm>

#include "mori/base/status.h"
#include "mori/bootstrap/bootstrap.h"

namespace mori {
namespace {

class Callbacks final : public Bootstrap {
 public:
  using Bootstrap::CheckRank;

  Callbacks(int rank, int size, AllGatherCallback all_gather)
      : Bootstrap(rank, size), all_gather_(std::move(all_gather)) {}

 private:
  absl::Status Call(const void* mine, void* all, size_t bytes) {
    try {
      return Annotate(all_gather_(mine, all, bytes), "the allgather callback");
    } catch (const std::exception& error) {
      return absl::UnknownError(absl::StrCat("the allgather callback threw: ", error.what()));
    }
  }

  // The callback takes equal lengths, so first learn the longest.
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                  absl::Duration /*timeout*/) override {
    struct Preface {
      int64_t rank = -1;
      uint64_t length = 0;
    };
    const Preface mine{rank(), bytes.size()};
    std::vector<Preface> prefaces(size());
    MORI_RETURN_IF_ERROR(Call(&mine, prefaces.data(), sizeof(mine)));
    size_t longest = 1;
    for (int r = 0; r < size(); ++r) {
      if (prefaces[r].rank != r || prefaces[r].length > kMaxBytes) {
        return InvalidArgument("the allgather callback did not put rank ", r, "'s bytes in place ",
                               r);
      }
      longest = std::max(longest, prefaces[r].length);
    }
    std::string padded(bytes);
    padded.resize(longest);
    std::string all(longest * size(), '\0');
    MORI_RETURN_IF_ERROR(Call(padded.data(), all.data(), longest));
    std::vector<std::string> parts(size());
    for (int r = 0; r < size(); ++r) parts[r] = all.substr(r * longest, prefaces[r].length);
    return parts;
  }

  AllGatherCallback all_gather_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Bootstrap>> CallbackBootstrap(int rank, int size,
                                                             AllGatherCallback all_gather) {
  MORI_RETURN_IF_ERROR(Callbacks::CheckRank(rank, size));
  if (all_gather == nullptr) return InvalidArgument("the allgather callback is null");
  return std::make_unique<Callbacks>(rank, size, std::move(all_gather));
}

}  // namespace mori
