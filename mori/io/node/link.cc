#include "mori/io/node/link.h"

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "mori/base/log.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/device/cpu_device.h"
#include "mori/io/node/streamer.h"
#include "mori/kernels/cpu_rows.h"
#include "mori/net/loop.h"

namespace mori::io {
namespace {

// A piece of at least this size is worth a GPU copy of its own.
constexpr int64_t kLongPieceBytes = 32 << 20;
// What a piece costs beside its bytes, so that a slice of tiny ones is short too.
constexpr int64_t kPieceCost = 64;

// The destination and the source of a piece.
std::pair<char*, char*> EndsOf(Op op, const Part& part, char* remote, const Piece& piece) {
  const std::pair write(remote + piece.remote, part.local->data() + piece.local);
  return op == Op::kWrite ? write : std::pair(write.second, write.first);
}

absl::StatusOr<std::shared_ptr<RevocationGuard>> MapGuard(int fd) {
  Device& cpu = CpuDevice::Instance();
  MORI_ASSIGN_OR_RETURN(const Memory page,
                        cpu.MapSegments({&fd, 1}, cpu.info().segment_alignment, {}));
  return std::reinterpret_pointer_cast<RevocationGuard>(page);
}

}  // namespace

absl::StatusOr<std::shared_ptr<RevocationGuard>> NodeLink::Greet(Message& greeting) {
  Device& cpu = CpuDevice::Instance();
  MORI_ASSIGN_OR_RETURN(const Segment segment, cpu.NewSegment(cpu.info().segment_alignment));
  MORI_ASSIGN_OR_RETURN(auto guard, MapGuard(segment.fd->get()));
  MORI_ASSIGN_OR_RETURN(const std::string process, ProcessId());
  greeting = {WireWriter().String(process).Int(reinterpret_cast<intptr_t>(guard.get())).Take(),
              segment.fd};
  return guard;
}

absl::StatusOr<std::unique_ptr<NodeLink>> NodeLink::Create(const Message& greeting, pid_t process) {
  WireReader reader(greeting.bytes);
  MORI_ASSIGN_OR_RETURN(const std::string own, ProcessId());
  auto link = std::make_unique<NodeLink>();
  link->same_process_ = reader.String() == own;
  void* const probe = reinterpret_cast<void*>(reader.Int());
  MORI_RETURN_IF_ERROR(reader.Finish("a peer's greeting"));
  if (greeting.fd == nullptr)
    return absl::ResourceExhaustedError("no file descriptor is left (raise `ulimit -n`)");
  MORI_ASSIGN_OR_RETURN(link->guard_, MapGuard(greeting.fd->get()));
  link->across_ = std::make_unique<CrossCopier>(process);
  if (const absl::Status reached = link->across_->Probe(probe); !reached.ok()) {
    Log(LogLevel::kInfo, reached.message());
    link->across_ = nullptr;
  }
  return link;
}

// Host memory is mapped at once, so that a region which waits for its first use has no descriptor.
absl::Status NodeLink::NoteGrant(RemoteBuffer& remote, int64_t address,
                                 NodeAccess::Offer offer) const {
  MORI_ASSIGN_OR_RETURN(remote.access,
                        NodeAccess::Parse(std::move(offer), address, remote.size, same_process_));
  if (!remote.on_gpu) remote.access->Keep(nullptr, remote.access->Map(nullptr));
  return absl::OkStatus();
}

std::optional<LinkKind> NodeLink::KindFor(const Buffer& local, const RemoteBuffer& remote) const {
  if (remote.access->MappedFor(local.gpu()) != nullptr) return LinkKind::kMapped;
  if (across_ && local.gpu() == nullptr && !remote.on_gpu) return LinkKind::kCrossMemory;
  return std::nullopt;
}

int64_t NodeLink::CopyMapped(Work& work, char* mapped, int64_t slice) {
  const Part* const part = work.cursor.part();
  const bool streaming = work.plan->bytes > kStreamingBytes;
  Streamer streamer;
  int64_t used = 0;
  while (work.cursor.part() == part && used < slice) {
    const Piece piece = work.cursor.Take(slice);
    const auto [to, from] = EndsOf(work.plan->op, *part, mapped, piece);
    if (streaming) {
      streamer.Add(to, from, piece.bytes);
    } else {
      std::memcpy(to, from, piece.bytes);
    }
    used += piece.bytes + kPieceCost;
  }
  streamer.Finish();  // before the work is seen to have finished
  return used;
}

absl::StatusOr<int64_t> NodeLink::CopyOnGpu(const WorkPtr& work, Device& gpu, int64_t slice) {
  Copier* const copier = copiers_.at(&gpu).get();
  if (copier->full()) return slice;
  const Op op = work->plan->op;
  Cursor& cursor = work->cursor;
  const Part* part = cursor.part();
  char* mapped = AccessOf(*part).MappedFor(&gpu);
  absl::StatusOr<Copier::Ticket> ticket;
  if (const Piece first = Cursor(cursor).Take(INT64_MAX); first.bytes >= kLongPieceBytes) {
    const auto [to, from] = EndsOf(op, *part, mapped, cursor.Take(first.bytes));
    ticket = copier->Copy(to, from, first.bytes);
  } else {
    ticket = copier->Launch(*work, [&] {
      while (copier->room() > 0) {
        const Piece piece = cursor.Take(copier->room());
        const auto [to, from] = EndsOf(op, *part, mapped, piece);
        copier->Add(to, from, piece.bytes);
        if (cursor.part() == part) continue;
        part = cursor.part();
        if (part == nullptr || part->local->gpu() != &gpu) break;
        mapped = AccessOf(*part).MappedFor(&gpu);
      }
    });
  }
  MORI_RETURN_IF_ERROR(ticket.status());
  Hold(*work);
  launches_.push_back({work, copier, *ticket});
  return net::kShortSlice;
}

absl::StatusOr<int64_t> NodeLink::Advance(const WorkPtr& work, int64_t slice) {
  const Part& part = *work->cursor.part();
  if (Device* const gpu = part.local->gpu()) return CopyOnGpu(work, *gpu, slice);
  Step();
  char* const mapped = AccessOf(part).MappedFor(nullptr);
  if (mapped != nullptr) return CopyMapped(*work, mapped, slice);
  MORI_ASSIGN_OR_RETURN(const CrossCopier::Copied copied,
                        across_->Copy(*work, AccessOf(part).address(), slice));
  return copied.bytes + copied.pieces * kPieceCost;
}

absl::Status NodeLink::CollectLaunches() {
  absl::Status status;
  for (; !launches_.empty(); launches_.pop_front()) {
    const Launch& launch = launches_.front();
    const absl::StatusOr<bool> ended = launch.copier->HasEnded(launch.ticket);
    if (!ended.value_or(true)) break;
    if (!ended.ok()) launch.copier->Finish();
    status.Update(ended.status());
    launch.work->status.Update(status);
    Step();
    Release(launch.work);
  }
  return status;
}

absl::StatusOr<Pace> NodeLink::Progress(int64_t slice) {
  const absl::Cleanup leave = [&] {
    if (launches_.empty()) guard_->Leave();
  };
  MORI_RETURN_IF_ERROR(CollectLaunches());
  WorkPtr work = Next();
  if (work != nullptr) {
    guard_->busy = 1;
    // If the counts differ, a message from the target is on its way, which stops some of the works
    // or all.
    const bool may_copy = guard_->withdrawals == withdrawals_;
    if (!may_copy) return launches_.empty() ? Pace::kIdle : Pace::kPolling;
    for (int64_t used = 0; work != nullptr && used < slice; work = Next()) {
      MORI_ASSIGN_OR_RETURN(const int64_t cost, Advance(work, slice - used));
      used += cost;
    }
  }
  if (!launches_.empty()) return Pace::kPolling;
  return work != nullptr ? Pace::kMoving : Pace::kIdle;
}

}  // namespace mori::io
