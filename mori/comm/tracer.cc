#include "mori/comm/tracer.h"

#include <cstring>
#include <vector>

#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/channel/call_text.h"
#include "mori/kernels/cpu_lane.h"

namespace mori {
namespace {

static_assert(sizeof(TraceRing) <= Device::kStagingBytes);

constexpr absl::string_view kPhases[] = {"",
                                         "prepare",
                                         "wait for ranks to begin",
                                         "move data",
                                         "signal",
                                         "wait for ranks to finish",
                                         "wait for ranks to receive",
                                         "wait for other nodes' sums",
                                         "exchange signals",
                                         "further rounds"};
static_assert(std::size(kPhases) == static_cast<int>(Phase::kRest) + 1);

size_t PhaseOf(uint64_t stamp) {
  return stamp % (1 << TraceRecord::kPhaseBits) % std::size(kPhases);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tracer>> Tracer::Open(const std::string& path, Device& device,
                                                     int rank, int size) {
  auto tracer = std::make_unique<Tracer>();
  MORI_ASSIGN_OR_RETURN(tracer->origin_, ReadClocks(device));
  tracer->tick_ns_ = 1e9 / static_cast<double>(device.info().ticks_per_second);
  MORI_ASSIGN_OR_RETURN(tracer->ring_, device.AllocateStaging());
  std::memset(tracer->ring_.get(), 0, sizeof(TraceRing));
  const std::string name =
      absl::StrCat("rank ", rank, " of ", size, " (", device.name(), " on ", HostName(), ")");
  MORI_ASSIGN_OR_RETURN(
      tracer->track_,
      Track::Open(path, name, rank, std::bind_front(&Tracer::Collect, tracer.get())));
  return tracer;
}

int64_t Tracer::TimeOf(uint64_t stamp) const {
  // A stamp lacks the clock's top bits, which the difference does not need.
  const int64_t ticks = static_cast<int64_t>(stamp - (origin_.ticks << TraceRecord::kPhaseBits)) >>
                        TraceRecord::kPhaseBits;
  return origin_.unix_ns + static_cast<int64_t>(static_cast<double>(ticks) * tick_ns_);
}

void Tracer::Collect(Track& track) {
  uint64_t lost = 0;
  for (uint64_t left = TraceRing::kRecords; left > 0; --left) {
    const TraceRecord& shared = ring()->records[collected_ % TraceRing::kRecords];
    TraceRecord record{CpuLane::LoadAcquire(&shared.number), CpuLane::LoadAcquire(&shared.call)};
    if (record.number <= collected_) break;
    for (int i = 0; i < TraceRecord::kStamps; ++i)
      record.stamps[i] = CpuLane::LoadAcquire(&shared.stamps[i]);
    // If its number has changed, the record is being overwritten.
    if (CpuLane::Load(&shared.number) != record.number) continue;
    lost += record.number - 1 - collected_;
    collected_ = record.number;
    Add(track, record);
  }
  if (lost > 0)
    track.AddInstant("lost", absl::StrCat(lost, " operations came too fast to be traced"));
}

void Tracer::Add(Track& track, const TraceRecord& record) const {
  std::vector<Track::Slice> phases;
  for (int i = 0; i + 1 < TraceRecord::kStamps && PhaseOf(record.stamps[i]) != 0; ++i) {
    phases.push_back({kPhases[PhaseOf(record.stamps[i])], TimeOf(record.stamps[i]),
                      TimeOf(record.stamps[i + 1])});
  }
  if (phases.empty()) return;
  const CallName call = CallName::FromBits(record.call);
  const bool moe = call.operation() >= Operation::kDispatch;
  track.Add(moe ? absl::StrCat("MoE slot ", call.detail()) : "collectives",
            {OperationName(call), phases.front().begin_ns, phases.back().end_ns},
            ArgumentsText(call), phases);
}

}  // namespace mori
