// What RdmaEndpoint::Post() adds to ibv_post_send(), with a provider that does nothing. Both post
// writes at random offsets to one queue pair, and take its completions; that is in the times.
#include <algorithm>
#include <chrono>
#include <random>
#include <thread>

#include "absl/strings/str_format.h"
#include "mori/verbs/tests/allocations.h"
#include "mori/verbs/tests/fake_nic.h"

namespace mori::bench {
namespace {

constexpr int kRequests = 128;  // between two polls
constexpr int kIterations = 2000;
constexpr int kSamples = 15;
constexpr int64_t kRegionBytes = 1 << 20;

struct Write {
  int64_t from;
  int64_t to;
  uint32_t bytes;
};

// A hash of a write, as the provider sees it.
uint64_t Digest(const ibv_send_wr& work) {
  return (work.sg_list->addr * 31 + work.wr.rdma.remote_addr) * 31 + work.sg_list->length;
}

class Bench {
 public:
  Bench(int batch, int signal_every) : batch_(batch), signal_every_(signal_every) {
    std::mt19937 random(1);
    for (Write& write : writes_)
      write = {static_cast<int64_t>(random() % (1 << 19)),
               static_cast<int64_t>(random() % (1 << 19)),
               static_cast<uint32_t>(1 + random() % 4096)};
  }

  // Prints a line, or returns false if the two ways have not posted the same.
  bool Run() {
    if (!context_.ConnectEndpoint(end_, end_.handle()).ok()) return false;
    uint64_t digest = 0;
    nic_.on_send = [&](const ibv_send_wr& work) { return digest = digest * 31 + Digest(work), 0; };
    Bare();
    const uint64_t expected = std::exchange(digest, 0);
    Ours();
    if (digest != expected) return false;
    nic_.on_send = nullptr;

    std::array<double, kSamples> bare;
    std::array<double, kSamples> ours;
    const int64_t before = testing::Allocations();
    for (int sample = 0; sample < kSamples; ++sample) {
      bare[sample] = Time(&Bench::Bare);
      ours[sample] = Time(&Bench::Ours);
    }
    const int64_t allocations = testing::Allocations() - before;
    std::ranges::sort(bare);
    std::ranges::sort(ours);
    absl::PrintF("%5d %13d %8.1f %8.1f %9.1f %12d\n", batch_, signal_every_, bare[kSamples / 2],
                 ours[kSamples / 2], ours[kSamples / 2] - bare[kSamples / 2], allocations);
    return good_;
  }

 private:
  bool Signaled(int index) const { return (index + 1) % signal_every_ == 0; }

  void Bare() {
    const auto base = reinterpret_cast<uintptr_t>(memory_.data());
    for (int first = 0; first < kRequests; first += batch_) {
      for (int i = 0; i < batch_; ++i) {
        const Write& write = writes_[first + i];
        lists_[i] = {base + write.from, write.bytes, 1};
        ibv_send_wr& work = chain_[i];
        work.next = i + 1 < batch_ ? &chain_[i + 1] : nullptr;
        work.sg_list = &lists_[i];
        work.num_sge = 1;
        work.send_flags = Signaled(first + i) ? IBV_SEND_SIGNALED : 0;
        work.wr.rdma = {base + write.to, 1001};
      }
      ibv_send_wr* refused = nullptr;
      good_ &= ibv_post_send(nic_.last_qp, chain_, &refused) == 0;
    }
    good_ &= ibv_poll_cq(nic_.last_qp->send_cq, kRequests, entries_) == kRequests / signal_every_;
  }

  void Ours() {
    for (int first = 0; first < kRequests; first += batch_) {
      for (int i = 0; i < batch_; ++i) {
        const Write& write = writes_[first + i];
        requests_[i] = {.op = RdmaOp::kWrite,
                        .local = local_.At(write.from),
                        .remote = remote_.At(write.to),
                        .bytes = write.bytes,
                        .signaled = Signaled(first + i)};
      }
      good_ &= end_.Post(std::span(requests_, batch_)).ok();
    }
    good_ &= queue_.Poll(completions_).value_or(0) == kRequests / signal_every_;
  }

  double Time(void (Bench::*post)()) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kIterations; ++i) (this->*post)();
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    return taken.count() / kIterations / kRequests;
  }

  const int batch_;
  const int signal_every_;
  bool good_ = true;
  Write writes_[kRequests];
  std::vector<char> memory_ = std::vector<char>(kRegionBytes);

  testing::FakeNic nic_;
  RdmaDeviceContext context_ =
      nic_.Open()->GetRdmaDeviceList()[0].CreateRdmaDeviceContext().value();
  RdmaEndpoint end_ = context_.CreateRdmaEndpoint().value();
  RdmaCompletionQueue queue_ = end_.completion_queue();
  RdmaMemoryRegion local_ = context_.RegisterRdmaMemoryRegion(memory_.data(), kRegionBytes).value();
  RdmaRemoteRegion remote_ = RdmaRemoteRegion::Parse(local_.Descriptor()).value();
  RdmaRequest requests_[kRequests];
  RdmaCompletion completions_[kRequests];

  ibv_send_wr chain_[kRequests] = {};
  ibv_sge lists_[kRequests];
  ibv_wc entries_[kRequests];
};

}  // namespace
}  // namespace mori::bench

int main() {
  // The C library skips atomic instructions in a process that has never had a second thread.
  std::thread([] {}).join();
  absl::PrintF("batch signals every  bare ns  mori ns  added ns  allocations\n");
  for (const int batch : {1, 32}) {
    for (const int signal_every : {1, 32}) {
      if (mori::bench::Bench(batch, signal_every).Run()) continue;
      absl::FPrintF(stderr, "the two ways differ\n");
      return 1;
    }
  }
  return 0;
}
