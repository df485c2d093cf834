// A rank's track in the trace: what its kernels have recorded, and what its host adds.
#pragma once

#include <memory>

#include "mori/base/track.h"
#include "mori/channel/trace.h"
#include "mori/device/clock.h"

namespace mori {

class Tracer {
 public:
  // Opens the rank's track in the file at `path`. The call can wait for running kernels.
  static absl::StatusOr<std::unique_ptr<Tracer>> Open(const std::string& path, Device& device,
                                                      int rank, int size);

  TraceRing* ring() const { return reinterpret_cast<TraceRing*>(ring_.get()); }
  Track& track() const { return *track_; }

 private:
  void Collect(Track& track);
  void Add(Track& track, const TraceRecord& record) const;
  int64_t TimeOf(uint64_t stamp) const;

  Memory ring_;
  ClockReading origin_;
  double tick_ns_ = 1;
  uint64_t collected_ = 0;
  std::unique_ptr<Track> track_;  // last, as its thread uses the rest
};

}  // namespace mori
