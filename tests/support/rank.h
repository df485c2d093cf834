// What a test has on each rank: a communicator, a stream, memory, and the probe kernels.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "mori/comm/communicator.h"

namespace mori {
struct ChannelContext;
}  // namespace mori

namespace mori::net {
class Nic;
}

namespace mori::testing {

using Bytes = std::vector<uint8_t>;

// A failure in a helper is a failure of the test.
class Rank {
 public:
  // A GPU's memory is taken at once, because allocating can wait for another rank's kernel.
  static absl::StatusOr<std::unique_ptr<Rank>> Create(Bootstrap& bootstrap, Device& device,
                                                      int64_t arena_bytes);

  // In the communicator.
  int rank() const { return comm_ ? comm_->rank() : bootstrap_.rank(); }
  int size() const { return comm_ ? comm_->size() : bootstrap_.size(); }
  Device& device() const { return device_; }
  Bootstrap& bootstrap() const { return bootstrap_; }
  StreamHandle stream(int index = 0) const { return streams_[index].get(); }

  Communicator& comm() { return *comm_; }
  const ChannelContext& context() const;
  std::vector<int> nodes() const;  // each rank's
  bool spans_nodes() const;
  // Collective: another communicator, whatever --nodes and --gpus say.
  absl::StatusOr<Communicator> OnOneNode();
  void Close() { comm_.reset(); }
  // Collective: replaces the communicator, with one on `device` if that is not null.
  absl::Status Reconnect(Device* device = nullptr);
  // Gives the ranks of later jobs these NICs, until it is called with null.
  static void SetNics(std::function<std::vector<std::shared_ptr<net::Nic>>(int rank)> open);
  // Collective: replaces the communicator with one of the ranks that are left. Returns their old
  // ranks.
  absl::StatusOr<std::vector<int>> Shrink();
  // Waits for the other ranks without using the communicator.
  void Meet();

  char* Allocate(int64_t bytes);
  void FreeAll();

  // Write(), Read() and Upload() wait for the stream first.
  void Write(void* to, const Bytes& bytes);
  Bytes Read(const void* from, int64_t bytes);
  char* Upload(const Bytes& bytes);

  // Waits for the streams, and gives the communicator's state.
  absl::Status Finish();

  // The error of a call that was accepted, which on a GPU comes after it has returned.
  absl::Status Outcome(absl::Status call) {
    call.Update(Finish());
    return call;
  }

  template <class K>
  absl::Status Launch(const typename K::Args& args, int blocks = 1, int stream_index = 0) {
    return launchers_[stream_index]->Launch(kernels_.at(K::kName), {blocks, 2048}, &args,
                                            stream(stream_index));
  }
  absl::Status SlowCopy(void* to, const void* from, int64_t bytes, absl::Duration delay = {},
                        int stream_index = 0);

 private:
  Rank(Bootstrap& bootstrap, Device& device, Device& real_device)
      : bootstrap_(bootstrap), device_(device), real_device_(real_device) {}

  Bootstrap& bootstrap_;
  Device& device_;
  Device& real_device_;  // the one that `device_` wraps under --gpus, and else the same
  std::vector<Stream> streams_;
  std::vector<std::unique_ptr<Launcher>> launchers_;
  std::map<std::string, Kernel> kernels_;
  Memory arena_;
  int64_t arena_bytes_ = 0;
  int64_t used_ = 0;
  std::vector<Memory> allocations_;
  std::optional<Communicator> comm_;
};

}  // namespace mori::testing
