// The link over RDMA. Each chunk of a work goes to the rail with the least in flight, and to
// another if that one fails.
#pragma once

#include "mori/transport/rail.h"

namespace mori::transport {

class VerbsLink final : public Link {
 public:
  struct Options {
    std::span<const Nic> nics;
    int depth = 0;
    // If the link is not required, works are left to the stream while no rail is up.
    bool required = false;
  };
  static absl::StatusOr<std::unique_ptr<VerbsLink>> Create(const std::string& greeting,
                                                           const Options& options,
                                                           const ControlSender& send_control);

  absl::StatusOr<bool> Ready() override;
  absl::StatusOr<LinkKind> Reach(Buffer& local, RemoteBuffer& remote) override;
  absl::StatusOr<Pace> Progress(int64_t slice) override;
  void AddPollEntries(std::vector<pollfd>& entries) override;
  absl::Status Take(WireReader& message) override;
  void Close() override;

 private:
  bool Any(Rail::State state) const;
  // The rail that should get the next chunk, or null if none has room.
  Rail* Freest();
  // Posts as much of `most` bytes at `cursor` as the rail takes, and gives how many.
  absl::StatusOr<int64_t> Post(Rail& rail, const WorkPtr& work, Cursor& cursor, int64_t most);
  absl::Status PostAll();
  void GiveAllBack();
  void Abandon(const WorkPtr& work) override;
  void Drop(std::deque<Chunk>& chunks, const WorkPtr& work);

  Options options_;
  int64_t peer_nics_ = 0;
  std::deque<Rail> rails_;
  std::deque<Chunk> lost_;
  std::vector<RdmaRequest> requests_;
};

}  // namespace mori::transport
