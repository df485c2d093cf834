// Transfers outlive their handles, and what has been dropped is given back.
#include "tests/transfers/agents.h"
#include "tests/transfers/lazy_gpu.h"
#include "tests/transfers/resources.h"

namespace mori::testing {
namespace {

using enum absl::StatusCode;
constexpr int64_t kBytes = 8 << 20;

class LifetimeTest : public ::testing::TestWithParam<LinkChoice> {
 protected:
  const Holder decode_{"decode", kBytes, {.link = GetParam()}};
  std::optional<Agent> prefill_ = Agent::Create("prefill").value();

  RemoteRegion Remote() const { return prefill_->Attach(decode_.region.Descriptor()).value(); }
};
INSTANTIATE_TEST_SUITE_P(, LifetimeTest, ::testing::Values(LinkChoice::kAuto, LinkChoice::kTcp));

TEST_P(LifetimeTest, TheUsersMemoryIsFreeOnceItsRegionIsDestroyedAndAllOfItHasBeenSent) {
  const std::string sent = RandomBytes(kBytes);
  std::string memory = sent;
  ASSERT_OK(Write(*prefill_, prefill_->Register(memory.data(), kBytes).value(), Remote(), 0, kBytes,
                  {.notify = "done"}));
  std::ranges::fill(memory, 0);
  ASSERT_EQ(decode_.agent.Notifications(kLong).value().size(), 1);
  EXPECT_TRUE(decode_.memory == sent);
}

TEST_P(LifetimeTest, AllocatedMemoryStaysForItsTransferAndThenGoes) {
  LazyGpu& gpu = LazyGpu::Get();
  const Stream stream = gpu.NewStream().value();
  const std::string sent = RandomBytes(kBytes);
  const RemoteRegion connected = Remote();
  const int64_t before = SharedMappings();
  absl::StatusOr<Transfer> transfer;
  {
    const LocalRegion local = prefill_->Allocate(kBytes).value();
    gpu.paused = true;
    ASSERT_OK(gpu.Copy(local.data(), sent.data(), kBytes, stream.get()));
    transfer = Write(*prefill_, local, Remote(), 0, kBytes,
                     {.after_stream = stream.get(), .device = &gpu});
  }
  EXPECT_EQ(SharedMappings(), before + 1);
  gpu.paused = false;
  ASSERT_OK(Done(transfer));
  EXPECT_TRUE(decode_.memory == sent);
  EXPECT_TRUE(Eventually([&] { return SharedMappings() == before; }));
}

TEST_P(LifetimeTest, AnAgentThatIsDestroyedFinishesItsTransfersFirst) {
  const std::string sent = RandomBytes(kBytes);
  const LocalRegion local = prefill_->Allocate(kBytes).value();
  sent.copy(static_cast<char*>(local.data()), kBytes);
  for (int i = 0; i < 4; ++i)
    ASSERT_OK(Write(*prefill_, local, Remote(), i * kBytes / 4, kBytes / 4, {.notify = ""}));
  prefill_.reset();
  EXPECT_EQ(decode_.agent.Notifications(absl::ZeroDuration()).value().size(), 4);
  EXPECT_TRUE(decode_.memory == sent);
}

TEST_P(LifetimeTest, ABatchKeepsItsRemoteRegion) {
  const LocalRegion local = prefill_->Allocate(8).value();
  const auto batch = [&] {
    const RemoteRegion remote = Remote();
    const int64_t zero = 0;
    const int64_t size = 8;
    const Pieces pieces{&local, &remote, {&zero, 1}, {&zero, 1}, {&size, 1}};
    return prefill_->Prepare(Direction::kRead, {&pieces, 1});
  }();
  ASSERT_OK(Done(batch->Post()));
  EXPECT_EQ(std::string(static_cast<char*>(local.data()), 8), decode_.memory.substr(0, 8));
}

TEST_P(LifetimeTest, ARegionThatThePeerHasDroppedCanBeDeregistered) {
  const LocalRegion local = prefill_->Allocate(8).value();
  const RemoteRegion kept = Remote();
  for (int i = 0; i < 50; ++i) {
    const LocalRegion region = decode_.agent.Allocate(8).value();
    ASSERT_OK(prefill_->Attach(region.Descriptor()));
    ASSERT_OK(region.Deregister());
    ASSERT_TRUE(Fails(prefill_->Attach(region.Descriptor()), kPermissionDenied, "no such region"));
    ASSERT_OK(Done(Write(*prefill_, local, kept, 0, 8)));
  }
}

TEST_P(LifetimeTest, HandlesOfDeregisteredRegionsAndLostPeersHaveNoDescriptors) {
  const int64_t before = OpenDescriptors();
  std::vector<LocalRegion> regions;
  std::vector<RemoteRegion> remotes;
  for (int i = 0; i < 5; ++i) {
    const Holder restarted("server", 8, {.link = GetParam()});
    remotes.push_back(prefill_->Attach(restarted.region.Descriptor()).value());
    regions.push_back(prefill_->Allocate(8).value());
    ASSERT_OK(Done(Write(*prefill_, regions.back(), remotes.back(), 0, 8)));
    ASSERT_OK(regions.back().Deregister());
  }
  EXPECT_TRUE(Eventually([&] { return OpenDescriptors() == before; }));
}

}  // namespace
}  // namespace mori::testing
