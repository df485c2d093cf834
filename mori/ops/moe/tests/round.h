// One dispatch and combine of a test, with all of its buffers in one block of device memory. The
// block is compared as a whole with what it should become, so a stray write shows too.
#pragma once

#include <map>
#include <string>

#include "mori/ops/moe/moe.h"
#include "mori/ops/moe/tests/reference.h"
#include "tests/support/rank.h"

namespace mori::testing {

class Round;

struct RoundStyle {
  int slot = 0;  // also picks the stream
  DType id_dtype = DType::kInt64;
  bool copies_out = false;  // use `out`, and do not copy from the slot's views
  bool ordinary = false;    // combine from the block, and not from the plan's buffer
  bool misaligned = false;  // start the rows one element off
  // Make the layout depend only on the number of tokens, so that one round can stand in for
  // another.
  bool fixed_layout = false;
  absl::Duration expert_time;
  bool split_dispatch = false;
  bool split_combine = false;
  Recipe recipe;
  // A round of the same routing and placement, whose route this one replays.
  const Round* replay_of = nullptr;
};

class Round {
 public:
  // `shape` gives the widths and types of this round, which may be smaller than the plan's.
  Round(Rank& rank, MoePlan& plan, const MoeOptions& shape, const Routing& routing, uint64_t seed,
        const RoundStyle& style = {});

  // The arguments of the calls, for tests that spoil one.
  DispatchInput input() const;
  Route route() const;
  Received own_arrays() const;
  Rows expert_output() const;
  MutableRows out() const;
  CombineOptions combine_options() const;
  MoeCall call() const { return {rank_->stream(style_.slot), style_.slot}; }

  absl::Status Dispatch();
  // Runs the experts, and then combines.
  absl::Status Combine();
  absl::Status Run();

  // The halves of Dispatch() and Combine(), whatever the style says.
  absl::Status DispatchSend();
  absl::Status DispatchReceive();
  absl::Status CombineSend();
  absl::Status CombineReceive() { return plan_->CombineReceive(call()); }

  // Replays `graph`, which was captured from `frame`, on this round's data.
  absl::Status RunAs(const Round& frame, const Graph& graph);

  // Waits for the stream, and compares everything.
  void Check();

 private:
  struct Area {
    int64_t offset;
    int64_t bytes;
  };

  template <class T>
  void Add(const std::string& name, const std::vector<T>& contents, bool is_output,
           int64_t room = 0, int shift = 0);
  template <class T = void>
  T* At(const std::string& name) const;

  void AddInputs(const RoundData& data);
  void AddReceived(const RoundData& data);
  // An area with a row for each received row, of which only those that `data` fills are checked.
  template <class Member>
  void AddRows(const std::string& name, const RoundData& data, Member member, int64_t row_bytes,
               int shift = 0);

  absl::Status TakeViews(const absl::StatusOr<Received>& got);
  absl::StatusOr<Rows> RunExperts();

  Rank* rank_;
  MoePlan* plan_;
  MoeOptions shape_;
  RoundStyle style_;
  int64_t tokens_ = 0;
  int64_t rows_ = 0;  // how many rows the areas for received rows have room for
  std::map<std::string, Area> areas_;
  Bytes before_;
  Bytes after_;
  Bytes unknown_;  // 1 for each byte that may end with any value
  char* block_ = nullptr;
};

}  // namespace mori::testing
