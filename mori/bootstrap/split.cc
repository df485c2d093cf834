#include "mori/bootstrap/split.h"

#include <algorithm>

#include "mori/base/wire.h"

namespace mori {
namespace {

constexpr absl::string_view kSplitting = "splitting a communicator";

// The bootstrap among the ranks of one color. The parts may need different numbers of rounds, and
// all of the group's ranks must join each round. So a part that has finished goes on with empty
// messages until all have.
class PartBootstrap final : public Bootstrap {
 public:
  PartBootstrap(Group& group, const std::vector<int>& members)
      : Bootstrap(static_cast<int>(std::ranges::find(members, group.rank()) - members.begin()),
                  static_cast<int>(members.size()), group.secret()),
        group_(group),
        members_(members) {}

 private:
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                  absl::Duration /*timeout*/) override {
    MORI_ASSIGN_OR_RETURN(const std::vector<Payload> all,
                          group_.AllGather(kSplitting, {}, {}, {absl::StrCat("+", bytes)}));
    std::vector<std::string> parts;
    for (const int member : members_) {
      if (all[member].bytes.empty())
        return LostRank(static_cast<int>(parts.size()), "has left the split").ToStatus();
      parts.push_back(all[member].bytes.substr(1));
    }
    return parts;
  }

  Group& group_;
  const std::vector<int>& members_;
};

absl::StatusOr<std::vector<int>> FindMembers(Group& group, int color, int key) {
  MORI_ASSIGN_OR_RETURN(
      const std::vector<Payload> requests,
      group.AllGather(kSplitting, {}, {}, {WireWriter().Int(color).Int(key).Take()}));
  std::vector<int> members;
  std::vector<int64_t> keys;
  for (int rank = 0; rank < group.size(); ++rank) {
    WireReader reader(requests[rank].bytes);
    if (reader.Int() == color) members.push_back(rank);
    keys.push_back(reader.Int());
  }
  std::ranges::sort(members, {}, [&](int rank) { return std::pair(keys[rank], rank); });
  return members;
}

// Turns `status`, which numbers the ranks as the part does, into an error that blames a rank of the
// whole group.
RankError InGroup(const absl::Status& status, int color, const std::vector<int>& members) {
  const int blamed = BlamedRank(status).value_or(-1);
  if (blamed < 0 || blamed >= std::ssize(members))
    return {status.code(), -1, absl::StrCat("in color ", color, ": ", status.message())};
  return {status.code(), members[blamed],
          absl::StrCat("rank ", members[blamed], ", which is rank ", blamed, " in color ", color,
                       ": ", status.message())};
}

}  // namespace

absl::Status SplitGroup(Group& group, int color, int key,
                        absl::FunctionRef<absl::Status(Bootstrap&)> set_up) {
  MORI_ASSIGN_OR_RETURN(const std::vector<int> members, FindMembers(group, color, key));
  PartBootstrap part(group, members);
  const absl::Status status = color < 0 ? absl::OkStatus() : set_up(part);
  const RankError error = group.failed() ? RankError{} : InGroup(status, color, members);
  // A rank that has missed a whole deadline does not get another.
  if (error.code == absl::StatusCode::kDeadlineExceeded && error.rank >= 0)
    group.Fail({error.code, error.rank, absl::StrCat(kSplitting, ": ", error.message)});
  for (bool finished = false; !finished;) {
    MORI_ASSIGN_OR_RETURN(const std::vector<Payload> all, group.AllGather(kSplitting));
    finished = std::ranges::all_of(all, &std::string::empty, &Payload::bytes);
  }
  return group.AllGather(kSplitting, {}, error.ToStatus()).status();
}

}  // namespace mori
