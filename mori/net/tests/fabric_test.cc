// Connections and rails over libfabric's real `tcp` provider, on loopback.
#include <dlfcn.h>
#include <sys/wait.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "mori/net/fabric/nic.h"
#include "mori/net/tests/conformance.h"

namespace mori::testing {
namespace {

using ::testing::HasSubstr;

// Each call opens the port anew, as another process would.
net::Nics OpenLoopback(absl::Duration patience = absl::Seconds(60)) {
  // Once it is loaded, mori finds it by its name.
  static void* const kLibrary = [] {
    setenv("FI_PROVIDER", "tcp", 1);  // NOLINT(concurrency-mt-unsafe)
    return dlopen(MORI_LIBFABRIC_PATH, RTLD_NOW);
  }();
  EXPECT_NE(kLibrary, nullptr);
  Settings settings{.transport = Transport::kLibfabric};
  settings.socket_interfaces = "lo";
  return net::OpenFabricNics(settings, {}, {.patience = patience}).value();
}

// Has stores go over the rails, as they do on EFA and Slingshot.
class WithStores : public net::Nic {
 public:
  explicit WithStores(std::shared_ptr<net::Nic> inner)
      : Nic(Whole(inner->info())), inner_(std::move(inner)) {}

  int DistanceFrom(Device* gpu) override { return inner_->DistanceFrom(gpu); }
  std::string Address() const override { return inner_->Address(); }
  std::optional<int> DistanceTo(absl::string_view address) const override {
    return inner_->DistanceTo(address);
  }
  absl::StatusOr<std::unique_ptr<net::Registration>> Register(std::span<char> memory, Device* gpu,
                                                              RdmaAccess access) override {
    return inner_->Register(memory, gpu, access);
  }
  absl::StatusOr<std::unique_ptr<net::RemoteKey>> ParseKey(absl::string_view key,
                                                           int64_t bytes) const override {
    return inner_->ParseKey(key, bytes);
  }
  absl::StatusOr<std::unique_ptr<net::Rail>> NewRail(const net::RailOptions& options) override {
    return inner_->NewRail(options);
  }

 private:
  static net::NicInfo Whole(net::NicInfo info) {
    info.keeps_words_whole = true;
    return info;
  }

  const std::shared_ptr<net::Nic> inner_;
};

// Its rails fail on demand, and fence only if they must, as on EFA and Slingshot.
class Breakable final : public WithStores {
 public:
  using WithStores::WithStores;

  absl::StatusOr<std::unique_ptr<net::Rail>> NewRail(const net::RailOptions& options) override {
    MORI_ASSIGN_OR_RETURN(std::unique_ptr<net::Rail> inner, WithStores::NewRail(options));
    return std::make_unique<Rail>(std::move(inner), options.must_fence, breaks);
  }

  std::atomic<bool> breaks = false;  // whether the next poll fails

 private:
  class Rail final : public net::Rail {
   public:
    Rail(std::unique_ptr<net::Rail> inner, bool fences, std::atomic<bool>& breaks)
        : inner_(std::move(inner)), fences_(fences), breaks_(breaks) {}

    std::string Handle() const override { return inner_->Handle(); }
    absl::Status Connect(absl::string_view peer) override { return inner_->Connect(peer); }
    bool fences() const override { return fences_; }
    int room() const override { return inner_->room(); }
    void Post(std::span<const net::RailRequest> requests) override {
      has_posted_ = true;
      inner_->Post(requests);
    }
    absl::Status Poll(uint64_t& completed) override {
      return has_posted_ && breaks_.exchange(false) ? absl::UnavailableError("it is cut")
                                                    : inner_->Poll(completed);
    }
    void Watch(net::Poller& poller) override { inner_->Watch(poller); }

   private:
    const std::unique_ptr<net::Rail> inner_;
    const bool fences_;
    std::atomic<bool>& breaks_;
    bool has_posted_ = false;
  };
};

net::Nics TwoWithStores() {
  return {std::make_shared<WithStores>(OpenLoopback()[0]),
          std::make_shared<WithStores>(OpenLoopback()[0])};
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         ::testing::ValuesIn(WithAndWithoutGpu(
                             {{.name = "tcp_provider",
                               .open = [] { return std::pair(OpenLoopback(), OpenLoopback()); },
                               .needs_both_loops = true},
                              {.name = "two_rails_with_stores",
                               .open = [] { return std::pair(TwoWithStores(), TwoWithStores()); },
                               .needs_both_loops = true}})),
                         CaseName);

// A rail between two buffers.
struct Link {
  Link(net::Nic& from, net::Nic& to, int64_t bytes)
      : own(bytes, 'a'),
        peers(bytes, 'b'),
        local(from.Register(own, nullptr, RdmaAccess::kLocal).value()),
        remote(to.Register(peers, nullptr, RdmaAccess::kReadWrite).value()),
        key(from.ParseKey(remote->Key(), bytes).value()),
        active(from.NewRail({}).value()),
        passive(to.NewRail({.passive = true}).value()) {
    EXPECT_OK(active->Connect(passive->Handle()));
    EXPECT_OK(passive->Connect(active->Handle()));
  }

  void Post(bool reads, int64_t bytes) {
    const net::RailRequest request{
        .reads = reads, .local = local.get(), .remote = key.get(), .bytes = bytes};
    active->Post({&request, 1});
    ++posted;
  }
  absl::Status Complete(bool with_peer = true) {
    for (const Deadline deadline(absl::Seconds(60)); completed < posted;) {
      if (deadline.passed()) return absl::DeadlineExceededError("the rail hangs");
      if (uint64_t steps = 0; with_peer) MORI_RETURN_IF_ERROR(passive->Poll(steps));
      MORI_RETURN_IF_ERROR(active->Poll(completed));
    }
    return absl::OkStatus();
  }
  void Greet() {
    Post(/*reads=*/false, 1);
    ASSERT_OK(Complete());
  }
  void PollThePeer() {
    for (uint64_t i = 0, steps = 0; i < 2000; ++i) ASSERT_OK(passive->Poll(steps));
  }

  std::vector<char> own;
  std::vector<char> peers;
  std::unique_ptr<net::Registration> local;
  std::unique_ptr<net::Registration> remote;
  std::unique_ptr<net::RemoteKey> key;
  std::unique_ptr<net::Rail> active;
  std::unique_ptr<net::Rail> passive;
  uint64_t posted = 0;
  uint64_t completed = 0;
};

class FabricTest : public ::testing::Test {
 protected:
  static constexpr int64_t kBytes = net::kMaxOpBytes;

  const std::shared_ptr<net::Nic> here_ = OpenLoopback()[0];
  const std::shared_ptr<net::Nic> there_ = OpenLoopback()[0];
};

TEST_F(FabricTest, TakesOnlyTheNamedInterfaceAndStartsNoThread) {
  const auto threads = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/task"));
  };
  const auto before = threads();
  const net::Nics nics = OpenLoopback();
  ASSERT_EQ(nics.size(), 1);
  EXPECT_EQ(nics[0]->info().name, "lo");
  EXPECT_EQ(nics[0]->info().details, "provider tcp, host memory only");
  Link link(*nics[0], *there_, 8);
  link.Greet();
  EXPECT_EQ(threads(), before);

  Settings settings{.transport = Transport::kLibfabric};
  settings.socket_interfaces = "no_such_interface";
  EXPECT_THAT(net::OpenNics(settings).status().message(), HasSubstr("no_such_interface"));
  settings.socket_interfaces = "lo";
  EXPECT_EQ(net::OpenNics(settings, nics).value(), nics);
}

TEST_F(FabricTest, APutCompletesOnlyInThePeersMemory) {
  Link link(*here_, *there_, 100);
  link.Greet();
  link.Post(/*reads=*/false, 100);
  for (int i = 0; i < 2000; ++i) ASSERT_OK(link.active->Poll(link.completed));
  EXPECT_EQ(link.completed, 1);
  ASSERT_OK(link.Complete());
  EXPECT_EQ(link.peers, link.own);
}

TEST_F(FabricTest, AKeyThatHasGoneFailsItsOwnRailOnly) {
  Link link(*here_, *there_, 100);
  Link other(*here_, *there_, 100);
  other.Greet();
  link.remote.reset();
  link.Post(/*reads=*/false, 100);
  EXPECT_EQ(link.Complete().code(), absl::StatusCode::kUnavailable);
  EXPECT_EQ(link.peers, std::vector(100, 'b'));
  other.Greet();
}

TEST_F(FabricTest, APeerThatHasGoneOrIsSilentGivesAnError) {
  const net::Nics hasty = OpenLoopback(absl::Milliseconds(500));
  for (const int how : {0, 1, 2, 3}) {
    SCOPED_TRACE(how);
    Link link(*hasty[0], *there_, 100);
    if (how % 2 == 1) link.Greet();
    if (how / 2 == 1) link.passive.reset();
    link.Post(/*reads=*/false, 100);
    EXPECT_EQ(link.Complete(/*with_peer=*/false).code(), absl::StatusCode::kUnavailable);
  }
}

TEST_F(FabricTest, AnAbandonedGetNeverLandsAndOtherRailsGoOn) {
  Link other(*here_, *there_, kBytes);
  other.Greet();
  for (const bool deregisters : {false, true}) {
    Link link(*here_, *there_, kBytes);
    link.Greet();
    link.Post(/*reads=*/true, kBytes);
    deregisters ? link.local.reset() : link.active.reset();
    link.PollThePeer();
    other.Post(/*reads=*/false, kBytes);
    ASSERT_OK(other.Complete());
    EXPECT_EQ(std::ranges::count(link.own, 'a'), kBytes);
  }
  EXPECT_EQ(other.peers, other.own);
}

TEST_F(FabricTest, NothingLandsOnceThePassiveEndHasGone) {
  Link link(*here_, *there_, kBytes);
  Link other(*here_, *there_, 1);
  link.Greet();
  link.Post(/*reads=*/false, kBytes);
  ASSERT_TRUE(link.passive->fences());
  link.passive.reset();
  other.PollThePeer();
  EXPECT_EQ(std::ranges::count(link.peers, 'a'), 1);
}

TEST_F(FabricTest, AForkedChildLeavesItsParentsRailsAlone) {
  auto link = std::make_unique<Link>(*here_, *there_, 100);
  link->Greet();
  link->Post(/*reads=*/false, 100);
  const pid_t child = fork();
  if (child == 0) {
    link.reset();
    _exit(here_->NewRail({}).ok() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  ASSERT_OK(link->Complete());
  link->Greet();
}

TEST_F(FabricTest, AFailedRailsPutGoesAgainOnlyIfTheRailFences) {
  for (const bool must_fence : {false, true}) {
    SCOPED_TRACE(must_fence);
    const auto nic = std::make_shared<Breakable>(here_);
    net::ConnectionOptions options{.nics = {nic}, .patience_for_rails = absl::Seconds(30)};
    options.rail.must_fence = must_fence;
    End one(options);
    options.nics = {std::make_shared<Breakable>(there_)};
    End other(options);
    Join(one, other);
    TestMemory& local = one.NewMemory(3000);
    TestMemory& remote = other.NewMemory(3000);
    const auto move = [&](net::OpCode code, int64_t at) {
      one.Post(local.Move(code, at, remote.At(at), 1000));
      return one.Quiet().ok() && local.Bytes(at, 1000) == remote.Bytes(at, 1000);
    };
    ASSERT_TRUE(move(net::OpCode::kPut, 0));
    nic->breaks = true;
    const bool has_arrived = move(net::OpCode::kPut, 1000);
    const std::vector<net::Refusal> refusals = one.TakeRefusals();
    EXPECT_EQ(one.traffic().replays, must_fence ? 1 : 0);
    ASSERT_EQ(refusals.size(), must_fence ? 0 : 1);
    EXPECT_TRUE(must_fence ? has_arrived : refusals[0].verdict == net::Verdict::kInDoubt);
    EXPECT_TRUE(move(net::OpCode::kGet, 2000));
  }
}

// The ends share a NIC between their loops, as a process's connections do.
TEST_F(FabricTest, StoresTakeTheSocketAndIdleLoopsSleep) {
  End one({.nics = {here_}, .patience_for_rails = absl::Seconds(30)});
  End other({.nics = {here_}, .patience_for_rails = absl::Seconds(30)});
  Join(one, other);
  TestMemory& local = one.NewMemory(1008);
  TestMemory& remote = other.NewMemory(1008);
  one.Post(local.Move(net::OpCode::kPut, 0, remote.At(8), 1000));
  one.Post(StoreOf(remote.At(0), 5));
  ASSERT_OK(one.Quiet());
  other.Post(remote.Move(net::OpCode::kPut, 0, local.At(1000), 1));
  ASSERT_OK(other.Quiet());
  EXPECT_EQ(remote.Word(0), 5);
  EXPECT_EQ(one.traffic().nic_bytes, 1000);

  struct Counter final : net::Task {
    void Watch(net::Poller& /*poller*/) override {}
    net::Pace Progress(int64_t /*slice*/) override {
      ++turns;
      return net::Pace::kIdle;
    }
    int turns = 0;
  } counter;
  std::unique_lock lock(other.loop());
  other.loop().Add(counter);
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  lock.lock();
  other.loop().Remove(counter);
  EXPECT_LT(counter.turns, 20);
}

}  // namespace
}  // namespace mori::testing
