#include "mori/bootstrap/renumber.h"

#include <charconv>

#include "absl/strings/match.h"

namespace mori {

RankError Renumber(const RankError& error, std::span<const int> old_ranks) {
  const auto known = [&](int rank) { return rank >= 0 && rank < std::ssize(old_ranks); };
  RankError result{error.code, known(error.rank) ? old_ranks[error.rank] : -1, ""};
  std::string& text = result.message;
  size_t list_end = std::string::npos;  // after the last number of a list of ranks
  for (absl::string_view rest = error.message; !rest.empty();) {
    const absl::string_view since = absl::string_view(text).substr(std::min(list_end, text.size()));
    const bool listed = text.ends_with("ranks ") || since == ", " || since == " and ";
    int rank = -1;
    const char* const end = std::from_chars(rest.data(), rest.data() + rest.size(), rank).ptr;
    const absl::string_view after = rest.substr(end - rest.data());
    if ((listed || text.ends_with("rank ") || text.ends_with("Rank ")) && known(rank) &&
        !absl::StartsWith(after, " more")) {
      absl::StrAppend(&text, old_ranks[rank]);
      list_end = listed ? text.size() : std::string::npos;
      rest = after;
    } else {
      text.push_back(rest.front());
      rest.remove_prefix(1);
    }
  }
  return result;
}

}  // namespace mori
