#include "mori/io/node/copier.h"

#include <algorithm>

#include "mori/base/status.h"
#include "mori/device/kernel_source.h"

namespace mori::io {
namespace {

// The most workers in a block. Small blocks leave the GPU room for other kernels between them.
constexpr int kWorkers = 8;

}  // namespace

absl::StatusOr<std::unique_ptr<Copier>> Copier::Create(Device& gpu) {
  std::unique_ptr<Copier> copier(new Copier(gpu));
  MORI_ASSIGN_OR_RETURN(copier->move_, gpu.Load(SourceOf<MoveKernel>(kImages)));
  MORI_ASSIGN_OR_RETURN(copier->stream_, gpu.NewStream());
  MORI_ASSIGN_OR_RETURN(copier->launcher_, gpu.NewLauncher(kMoves));
  MORI_ASSIGN_OR_RETURN(copier->staging_, gpu.AllocateStaging());
  for (int i = 0; i < kLaunches; ++i)
    copier->lists_[i].moves = reinterpret_cast<Move*>(copier->staging_.get()) + i * kMoves;
  return copier;
}

void Copier::Add(char* to, const char* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kMoveBytes)
    next_->moves[next_->count++] = {to + at, from + at, std::min(kMoveBytes, bytes - at)};
}

absl::StatusOr<Copier::Ticket> Copier::Launch(Work& work, absl::FunctionRef<void()> add) {
  for (List& list : lists_) {
    if (list.begin != work.cursor || list.plan.lock() != work.plan || !list.end) continue;
    work.cursor = *list.end;
    return Launch(list);
  }
  // A list that is of no more use, or else the one that ran longest ago, whose launch has ended.
  next_ = &*std::ranges::min_element(lists_, {}, [this](const List& list) {
    return list.launch <= ended_ && list.plan.expired() ? 0 : list.launch;
  });
  next_->count = 0;
  next_->plan = work.plan;
  next_->begin = work.cursor;
  add();
  next_->end = work.cursor;
  return Launch(*next_);
}

absl::StatusOr<Copier::Ticket> Copier::Launch(List& list) {
  const MoveKernel::Args args{list.moves, list.count};
  const int workers = std::min(kWorkers, gpu_.info().workers_per_block);
  const Grid grid{.blocks = std::max(1, DivideUp(static_cast<int>(list.count), workers)),
                  .scratch_bytes = kWorkers * sizeof(Move),
                  .workers = workers};
  MORI_ASSIGN_OR_RETURN(list.launch, Mark(launcher_->Launch(move_, grid, &args, stream_.get())));
  return list.launch;
}

absl::StatusOr<Copier::Ticket> Copier::Copy(char* to, const char* from, int64_t bytes) {
  return Mark(gpu_.Copy(to, from, bytes, stream_.get()));
}

absl::StatusOr<Copier::Ticket> Copier::Mark(const absl::Status& started) {
  MORI_RETURN_IF_ERROR(started);
  absl::StatusOr<Event> event = gpu_.RecordEvent(stream_.get());
  if (!event.ok()) {
    gpu_.Synchronize(stream_.get()).IgnoreError();
    return event.status();
  }
  events_.push_back(*std::move(event));
  return ended_ + events_.size();
}

absl::StatusOr<bool> Copier::HasEnded(Ticket ticket) {
  for (; ended_ < ticket; ++ended_, events_.pop_front()) {
    MORI_ASSIGN_OR_RETURN(const bool passed, gpu_.HasPassed(events_.front().get()));
    if (!passed) return false;
  }
  return true;
}

void Copier::Finish() {
  // If the GPU has failed, it runs nothing more either.
  if (!events_.empty()) gpu_.Synchronize(stream_.get()).IgnoreError();
  ended_ += events_.size();
  events_.clear();
}

}  // namespace mori::io
