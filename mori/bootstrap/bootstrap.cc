#include "mori/bootstrap/bootstrap.h"

#include "mori/base/deadline.h"
#include "mori/base/portable.h"
#include "mori/base/status.h"

namespace mori {

absl::StatusOr<std::vector<std::string>> Bootstrap::AllGather(absl::string_view bytes,
                                                              absl::Duration timeout) {
  MORI_RETURN_IF_ERROR(CheckRange("the number of bytes", std::ssize(bytes), 0, kMaxBytes));
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  if (size_ == 1) return std::vector{std::string(bytes)};
  return Gather(bytes, timeout);
}

absl::Status Bootstrap::CheckRank(int rank, int size) {
  MORI_RETURN_IF_ERROR(CheckRange("the number of ranks", size, 1, kMaxRanks));
  return CheckRange("the rank", rank, 0, size - 1);
}

}  // namespace mori
