// The verbs link on Soft-RoCE, with two rails that go down and come back.
#include <net/if.h>
#include <sys/ioctl.h>

#include <fstream>

#include "tests/transfers/child.h"
#include "tests/transfers/two_ends.h"

namespace mori::testing {

// The first agent's queues are 16 deep.
const AgentOptions kFirst{
    .link = LinkChoice::kVerbs, .rdma_devices = "rxe0,rxe2", .queue_depth = 16};
const AgentOptions kSecond{.link = LinkChoice::kVerbs, .rdma_devices = "rxe3,rxe1"};

std::vector<LinkCase> LinkCases() { return {{"verbs", LinkKind::kVerbs}}; }
std::vector<AgentCase> AgentCases() { return {{"verbs", LinkKind::kVerbs, kFirst, kSecond}}; }

namespace {

using enum absl::StatusCode;
constexpr int64_t kBytes = 24 << 20;
constexpr int64_t kFewerBytes = 8 << 20;

// The bytes sent by one end of a cable. End 0 is the first agent's.
int64_t SentOn(int cable, int end = 0) {
  int64_t bytes = 0;
  std::ifstream(absl::StrCat("/sys/class/net/veth", 2 * cable + end, "/statistics/tx_bytes")) >>
      bytes;
  return bytes;
}

// Takes the second cable up or down. Starting `ip` for that could take longer than a transfer.
void SetSecondCable(bool up) {
  const Fd any(socket(AF_INET, SOCK_DGRAM, 0));
  ifreq request{.ifr_ifrn = {"veth3"}};
  ASSERT_EQ(ioctl(any.get(), SIOCGIFFLAGS, &request), 0);
  request.ifr_flags = up ? request.ifr_flags | IFF_UP : request.ifr_flags & ~IFF_UP;
  ASSERT_EQ(ioctl(any.get(), SIOCSIFFLAGS, &request), 0);
}

bool IsUp(const char* device) {
  return net::OpenNics({.transport = Transport::kVerbs, .rdma_devices = device}).ok();
}

// Sets the cable, and returns when the ports at its ends show it.
void SettleSecondCable(bool up) {
  SetSecondCable(up);
  for (const Deadline deadline(kLong); IsUp("rxe2") != up || IsUp("rxe3") != up;)
    ASSERT_FALSE(deadline.passed());
}

// Returns when that end of the second cable is carrying the transfer.
Transfer OnSecondCable(const absl::StatusOr<Transfer>& transfer, int end = 0) {
  const int64_t before = SentOn(1, end);
  while (SentOn(1, end) < before + 100'000 && !transfer->Wait(absl::Milliseconds(1)).value()) {
  }
  return *transfer;
}

// Starts a write of new bytes, and returns when the second cable is carrying it too.
Transfer StartOnBoth(Agents& agents) {
  RandomBytes(agents.remote.size()).copy(agents.a.memory.data(), agents.remote.size());
  return OnSecondCable(agents.WriteAll({.notify = "done"}));
}

class RailsTest : public ::testing::Test {
  void TearDown() override { SettleSecondCable(true); }
};

void ExpectArrival(const Agents& agents, const Transfer& transfer) {
  EXPECT_THAT(agents.Heard(), ::testing::ElementsAre("prefill: done"));
  EXPECT_TRUE(agents.a.memory == agents.b.memory);
  EXPECT_OK(Done(transfer));
  EXPECT_TRUE(agents.Heard(absl::Milliseconds(200)).empty());
}

TEST_F(RailsTest, AWriteIsStripedAndSurvivesARailWhichIsThenUsedAgain) {
  Agents agents(kBytes, kFirst, kSecond);
  const int64_t before[] = {SentOn(0), SentOn(1)};
  ExpectArrival(agents, StartOnBoth(agents));
  for (int cable : {0, 1}) EXPECT_GT(SentOn(cable) - before[cable], kBytes / 8);

  const Transfer transfer = StartOnBoth(agents);
  SetSecondCable(false);
  EXPECT_FALSE(transfer.Poll().value());
  ExpectArrival(agents, transfer);

  SetSecondCable(true);
  const int64_t returned = SentOn(1);
  for (const Deadline deadline(kLong); SentOn(1) < returned + 1'000'000 && !deadline.passed();)
    ASSERT_OK(Done(Write(agents.a.agent, agents.a.region, agents.remote, 0, 2 << 20)));
  EXPECT_GT(SentOn(1), returned + 1'000'000);
}

TEST_F(RailsTest, AReadSurvivesARail) {
  const Agents agents(kFewerBytes, kFirst, kSecond);
  const std::string expected = agents.b.memory;
  const int64_t zero = 0;
  const Pieces all{&agents.a.region, &agents.remote, {&zero, 1}, {&zero, 1}, {&kFewerBytes, 1}};
  const Transfer transfer = OnSecondCable(agents.a.agent.Read(all, {.notify = "done"}), 1);
  SetSecondCable(false);
  EXPECT_FALSE(transfer.Poll().value());
  ExpectArrival(agents, transfer);
  EXPECT_TRUE(agents.a.memory == expected);
  EXPECT_GT(agents.a.agent.Counters(agents.b.agent.name()).value().retries, 0);
}

TEST_F(RailsTest, AWriteIsCancelledWhileItsRailFailsAndItsMemoryIsFree) {
  Agents agents(kFewerBytes, kFirst, kSecond);
  const Transfer transfer = StartOnBoth(agents);
  SetSecondCable(false);
  transfer.Cancel();
  EXPECT_TRUE(Fails(transfer.Wait(absl::Seconds(10)), kCancelled, "was cancelled"));
  // No chunk that the rail lost is sent again, with these bytes.
  std::ranges::fill(agents.a.memory, 'x');
  ASSERT_OK(Done(Write(agents.a.agent, agents.a.region, agents.remote, 0, 1, {.notify = "next"})));
  EXPECT_THAT(agents.Heard(), ::testing::ElementsAre("prefill: next"));
  ASSERT_OK(agents.b.region.Deregister());
  EXPECT_EQ(agents.b.memory[0], 'x');
  EXPECT_EQ(agents.b.memory.find("xxxxxxxx"), std::string::npos);
}

const ChildOptions kChild{
    .link = LinkChoice::kVerbs, .rdma_devices = "rxe3,rxe1", .bytes = 1 << 20};

TEST_F(RailsTest, APeerThatWritesAndIsWrittenToIsKilledWhileARailFails) {
  const Holder parent("parent", kChild.bytes, kFirst);
  Child child(kChild, parent.agent, "server");
  const RemoteRegion remote = parent.agent.Attach(child.descriptors[0]).value();
  ASSERT_EQ(child.Flood(parent.region), "verbs");
  const std::vector<int64_t> zeros(10'000);
  const Transfer transfer = OnSecondCable(
      parent.agent.Write({&parent.region, &remote, zeros, zeros, {&kChild.bytes, 1}}));
  SetSecondCable(false);
  child.Kill();
  EXPECT_TRUE(Fails(transfer.Wait(absl::Seconds(2)), kUnavailable, "peer 'server': "));
  EXPECT_EQ(parent.agent.LostPeers(absl::Seconds(2)).value().size(), 1);
  EXPECT_OK(parent.region.Deregister());
}

TEST_F(RailsTest, AStoppedInitiatorIsRevokedWithoutItsHelp) {
  const Holder parent("parent", kChild.bytes, kFirst);
  Child child(kChild, parent.agent, "writer");
  ASSERT_EQ(child.Flood(parent.region), "verbs");
  child.Stop();
  ASSERT_OK(parent.agent.Revoke("writer"));
  Clear(parent.region);
  child.Continue();
  EXPECT_THAT(child.Hear(), ::testing::HasSubstr("revoked"));
  EXPECT_TRUE(IsClear(parent.region));
}

TEST_F(RailsTest, APortThatWasDownAtFirstServesLaterPeers) {
  SettleSecondCable(false);
  const Agents agents(4 << 20, kFirst, kSecond);
  ASSERT_OK(Done(agents.WriteAll()));
  SettleSecondCable(true);
  const Holder late("late", 4 << 20, {.link = LinkChoice::kVerbs, .rdma_devices = "rxe2"});
  const RemoteRegion remote = late.agent.Attach(agents.b.region.Descriptor()).value();
  ASSERT_OK(Done(Write(late.agent, late.region, remote, 0, 4 << 20)));
  EXPECT_TRUE(late.memory == agents.b.memory);
  ExpectArrival(agents, agents.WriteAll({.notify = "done"}).value());
}

// NOLINTBEGIN(concurrency-mt-unsafe): idle agents read no variable.
TEST_F(RailsTest, AgentsOnTwoNodesChooseVerbsFallBackToTcpAndReturn) {
  setenv("MORI_NODE_ID", "elsewhere", 1);
  Holder b("decode", kBytes, {.listen = "0.0.0.0", .rdma_devices = "rxe3"});
  unsetenv("MORI_NODE_ID");
  // With no default route, it has chosen the first interface that is no loopback.
  EXPECT_THAT(b.agent.address(), ::testing::StartsWith("192.0.2."));
  const Holder a("prefill", kBytes, {.rdma_devices = "rxe2"});
  const RemoteRegion remote = a.agent.Attach(b.region.Descriptor()).value();
  EXPECT_EQ(a.agent.LinkBetween(a.region, remote).value(), LinkKind::kVerbs);
  const auto transfer = Write(a.agent, a.region, remote, 0, kBytes);
  SetSecondCable(false);
  EXPECT_OK(Done(transfer));
  EXPECT_TRUE(a.memory == b.memory);
  EXPECT_EQ(a.agent.LinkBetween(a.region, remote).value(), LinkKind::kTcp);

  SetSecondCable(true);
  const int64_t returned = SentOn(1);
  for (const Deadline deadline(kLong); SentOn(1) < returned + 1'000'000 && !deadline.passed();) {
    Clear(b.region);
    ASSERT_OK(Done(Write(a.agent, a.region, remote, 0, 2 << 20)));
    ASSERT_EQ(a.memory.compare(0, 2 << 20, b.memory, 0, 2 << 20), 0);
  }
  EXPECT_GT(SentOn(1), returned + 1'000'000);
  EXPECT_EQ(a.agent.LinkBetween(a.region, remote).value(), LinkKind::kVerbs);
}
// NOLINTEND(concurrency-mt-unsafe)

TEST_F(RailsTest, VerbsThatWereAskedForNeverFallBack) {
  const Agent server = Agent::Create("server", {.link = LinkChoice::kTcp}).value();
  EXPECT_TRUE(Fails(Agent::Create("client", kFirst)->Connect(server.address()), kFailedPrecondition,
                    "only TCP"));
  EXPECT_TRUE(Refused(Agent::Create("client", {.rdma_devices = "mlx5_0"}),
                      "'mlx5_0', but the ports here are"));
}

}  // namespace
}  // namespace mori::testing
