// A GPU that the CPU plays. Its work runs only when it has been asked about twice, so that whoever
// does not wait for it gets wrong bytes. Threads of one process share its memory.
#pragma once

#include <unistd.h>

#include <deque>
#include <mutex>

#include "mori/device/cpu_device.h"
#include "mori/kernels/cpu_worker.h"

namespace mori::testing {

class LazyGpu final : public CpuDevice {
 public:
  static LazyGpu& Get() {
    static auto* const kGpu = new LazyGpu;
    return *kGpu;
  }

  absl::StatusOr<Stream> NewStream() override { return std::make_shared<Queue>(); }

  absl::Status Copy(void* to, const void* from, int64_t bytes, StreamHandle stream) override {
    return Enqueue(stream, [=, this] { CpuDevice::Copy(to, from, bytes, nullptr).IgnoreError(); });
  }

  absl::StatusOr<Memory> AllocateStaging() override {
    busy.wait(true);
    return CpuDevice::AllocateStaging();
  }

  absl::Status Synchronize(StreamHandle stream) override {
    busy.wait(true);
    const std::scoped_lock lock(mutex_);
    if (stream != nullptr) RunUpTo(*static_cast<Queue*>(stream), INT64_MAX);
    return absl::OkStatus();
  }

  absl::StatusOr<Event> RecordEvent(StreamHandle stream) override {
    const std::scoped_lock lock(mutex_);
    auto* const queue = static_cast<Queue*>(stream);
    return std::make_shared<Mark>(queue, queue->done + std::ssize(queue->steps));
  }

  absl::StatusOr<bool> HasPassed(void* event) override {
    const std::scoped_lock lock(mutex_);
    Mark& mark = *static_cast<Mark*>(event);
    if (std::exchange(mark.asked, true) && !paused && !busy) RunUpTo(*mark.queue, mark.position);
    return mark.queue->done >= mark.position;
  }

  absl::StatusOr<std::unique_ptr<Launcher>> NewLauncher(int /*max_blocks*/) override {
    struct Lazy final : Launcher {
      absl::Status Launch(Kernel kernel, const Grid& grid, const void* args,
                          StreamHandle stream) override {
        const auto* bytes = static_cast<const char*>(args);
        ++Get().launches;
        return Get().Enqueue(stream, [=, copy = std::vector(bytes, bytes + kernel.args_bytes)] {
          std::vector<char> scratch(grid.scratch_bytes);
          for (int block = 0; block < grid.blocks; ++block) {
            CpuWorker worker(block, grid.blocks, scratch.data(), false);
            reinterpret_cast<CpuEntry>(kernel.entry)(worker, copy.data());
          }
        });
      }
      bool Idle() override { return false; }
    };
    return std::make_unique<Lazy>();
  }

  std::atomic<bool> paused = false;  // then only Synchronize() runs anything
  // Then nothing runs, and the calls that could wait for a long kernel do so until notify_all().
  std::atomic<bool> busy = false;
  std::atomic<int> launches = 0;

 private:
  struct Queue {
    std::deque<std::function<void()>> steps;
    int64_t done = 0;
  };
  struct Mark {
    Queue* queue;
    int64_t position;
    bool asked = false;
  };

  LazyGpu()
      : CpuDevice({.kind = DeviceKind::kCuda,
                   .memory_bytes = 1 << 30,
                   .segment_alignment = getpagesize()}) {}

  absl::Status Enqueue(StreamHandle stream, std::function<void()> step) {
    const std::scoped_lock lock(mutex_);
    stream == nullptr ? step() : static_cast<Queue*>(stream)->steps.push_back(std::move(step));
    return absl::OkStatus();
  }

  static void RunUpTo(Queue& queue, int64_t position) {
    for (; queue.done < position && !queue.steps.empty(); ++queue.done, queue.steps.pop_front())
      queue.steps.front()();
  }

  std::mutex mutex_;
};

}  // namespace mori::testing
