// What a proxy hands to its carrier.
#include "mori/queue/proxy/proxy.h"

#include <atomic>
#include <thread>

#include "mori/queue/device.h"
#include "mori/queue/endpoint.h"
#include "tests/support/matchers.h"

namespace mori::queue {
namespace {

constexpr ProviderType kProxy = ProviderType::kProxy;

// Holds the proxy up in its first poll, so that it then finds all requests at once. It lets
// `successes` of them succeed, and refuses the next.
class Recorder final : public Carrier {
 public:
  std::string Handle() const override { return ""; }
  absl::Status Connect(absl::string_view /*peer*/) override { return absl::OkStatus(); }
  std::string peer() const override { return "a recorder"; }
  void Abort() override { open = true; }

  void Start(std::span<const QueueRequest> requests, Report& report) override {
    for (const QueueRequest& request : requests) sizes.push_back(request.bytes);
    report.sends = std::min<int>(successes, std::ssize(requests));
    if (successes < std::ssize(requests)) report.Fail(QueueStatus::kRemoteAccess, "no more");
  }
  void Poll(Report& /*report*/) override {
    for (polled = true; !open;) std::this_thread::yield();
  }

  std::atomic<bool> polled = false;
  std::atomic<bool> open = false;
  int successes = INT32_MAX;
  std::vector<int64_t> sizes;
};

class ProxyTest : public ::testing::Test {
 protected:
  void SetUp() override {
    auto carrier = std::make_unique<Recorder>();
    recorder = carrier.get();
    ASSERT_OK_AND_ASSIGN(auto proxy, StartProxy(*Device::Open("cpu").value(), std::move(carrier),
                                                {16, 1, absl::Seconds(30)}));
    endpoint.emplace(std::move(proxy));
    while (!recorder->polled) std::this_thread::yield();
  }

  SendTicket Write(uint64_t from, uint64_t to, int64_t bytes, uint32_t remote_key = 2) {
    return PostWrite<kProxy>(endpoint->view(), {from, 1}, {to, remote_key}, bytes);
  }

  Recorder* recorder = nullptr;
  std::optional<QueueEndpoint> endpoint;
};

TEST_F(ProxyTest, MergesOnlyWritesThatAreAdjacentOnBothSides) {
  Write(0, 1000, 100);
  Write(100, 1100, 20);
  Write(120, 1120, 30);
  Write(150, 1150, 8);  // it may be a signal
  Write(158, 1158, 10);
  Write(168, 2000, 11);
  Write(0, 2011, 12);
  Write(12, 2023, 13, /*remote_key=*/3);
  PostRead<kProxy>(endpoint->view(), {25, 1}, {2036, 3}, 14);
  Write(0, 0, kMaxRequestBytes);
  const SendTicket last = Write(kMaxRequestBytes, kMaxRequestBytes, 15);
  recorder->open = true;
  ASSERT_EQ(PollCq<kProxy>(endpoint->view(), last), QueueStatus::kOk);
  EXPECT_THAT(recorder->sizes,
              ::testing::ElementsAre(150, 8, 10, 11, 12, 13, 14, kMaxRequestBytes, 15));
}

TEST_F(ProxyTest, AnIdleProxySleepsUntilAKernelWakesIt) {
  recorder->open = true;
  const Waker& waker = endpoint->view().control->proxy;
  for (uint32_t round = 0; round < 3; ++round) {
    for (const Deadline deadline(absl::Seconds(30)); CpuLane::Load(&waker.sleepers) == 0;) {
      ASSERT_FALSE(deadline.passed());
      std::this_thread::yield();
    }
    ASSERT_EQ(PollCq<kProxy>(endpoint->view(), Write(0, 0, 16)), QueueStatus::kOk);
  }
  EXPECT_GT(CpuLane::Load(&waker.wakes), 0);
}

TEST_F(ProxyTest, MergedWritesSucceedAndFailTogether) {
  recorder->successes = 1;
  Write(0, 0, 16);
  const SendTicket good = Write(16, 16, 16);
  const SendTicket bad = Write(100, 100, 16);
  Write(116, 116, 16);
  recorder->open = true;
  EXPECT_EQ(PollCq<kProxy>(endpoint->view(), bad), QueueStatus::kRemoteAccess);
  EXPECT_EQ(PollCq<kProxy>(endpoint->view(), good), QueueStatus::kOk);
  EXPECT_TRUE(testing::Fails(endpoint->status(), absl::StatusCode::kPermissionDenied,
                             "a recorder has failed: no more"));
}

}  // namespace
}  // namespace mori::queue
