// What a token and a descriptor open, and what they do not.
#include <future>

#include "mori/base/socket.h"
#include "mori/io/descriptor.h"
#include "mori/io/greeting.h"
#include "tests/transfers/agents.h"

namespace mori::testing {
namespace {

using enum absl::StatusCode;
using ::testing::HasSubstr;
using ::testing::Not;
constexpr char kToken[] = "the job's token";

io::Descriptor Parsed(const LocalRegion& region) {
  return io::Descriptor::Parse(region.Descriptor()).value();
}

class SecretTest : public ::testing::TestWithParam<LinkChoice> {
 protected:
  const Holder owner_{"owner", 8, {.token = kToken, .link = GetParam()}};
  const Holder guest_{"guest", 8};
};
INSTANTIATE_TEST_SUITE_P(, SecretTest, ::testing::Values(LinkChoice::kAuto, LinkChoice::kTcp));

TEST_P(SecretTest, ADescriptorOpensOnlyItsOwnRegion) {
  const LocalRegion other = owner_.agent.Allocate(8).value();
  EXPECT_THAT(owner_.region.Descriptor(), Not(HasSubstr(kToken)));
  io::Descriptor altered = Parsed(owner_.region);
  EXPECT_TRUE(Fails(guest_.agent.Connect(owner_.agent.address(), altered.pass.secret),
                    kPermissionDenied, "token is wrong"));
  altered.pass.key = Parsed(other).pass.key;
  EXPECT_TRUE(Fails(guest_.agent.Attach(altered.Serialize()), kPermissionDenied,
                    "not the one that made the descriptor"));

  ASSERT_OK(guest_.agent.Attach(owner_.region.Descriptor()));
  EXPECT_OK(guest_.agent.Notify("owner", "hello"));
  EXPECT_TRUE(
      Fails(guest_.agent.Attach(altered.Serialize()), kPermissionDenied, "no such descriptor"));
  EXPECT_OK(guest_.agent.Attach(other.Descriptor()));
}

// A server attaches its clients' descriptors, and one client must not get at another's region.
TEST_P(SecretTest, AnAlteredDescriptorDoesNotOpenARegionThatIsAttachedAlready) {
  const LocalRegion other = owner_.agent.Allocate(8).value();
  const RemoteRegion attached = guest_.agent.Attach(other.Descriptor()).value();
  io::Descriptor altered = Parsed(owner_.region);
  altered.pass.key = Parsed(other).pass.key;
  EXPECT_TRUE(
      Fails(guest_.agent.Attach(altered.Serialize()), kPermissionDenied, "no such descriptor"));
  EXPECT_OK(Done(Write(guest_.agent, guest_.region, attached, 0, 8)));
}

TEST_P(SecretTest, DescriptorsOfTwoEpochsOpenOneRegionUntilItIsDeregistered) {
  const RemoteRegion first = guest_.agent.Attach(owner_.region.Descriptor()).value();
  ASSERT_OK(owner_.agent.Revoke("another"));
  ASSERT_OK(Done(Write(guest_.agent, guest_.region,
                       guest_.agent.Attach(owner_.region.Descriptor()).value(), 0, 4)));
  ASSERT_OK(Done(Write(guest_.agent, guest_.region, first, 4, 4)));
  EXPECT_EQ(owner_.memory, guest_.memory);
  const RemoteRegion second = guest_.agent.Attach(owner_.region.Descriptor()).value();
  ASSERT_OK(owner_.region.Deregister());
  for (const RemoteRegion& remote : {first, second})
    EXPECT_TRUE(Fails(Done(Write(guest_.agent, guest_.region, remote, 0, 8)), kPermissionDenied,
                      "deregistered"));
}

TEST_P(SecretTest, TheTokenOpensNoRegion) {
  ASSERT_OK(guest_.agent.Connect(owner_.agent.address(), kToken));
  io::Descriptor forged = Parsed(owner_.region);
  for (const std::string& secret :
       {std::string(), std::string(kToken), DeriveSecret(kToken, forged.pass.name())}) {
    forged.pass.secret = secret;
    EXPECT_TRUE(
        Fails(guest_.agent.Attach(forged.Serialize()), kPermissionDenied, "no such descriptor"));
  }
}

TEST_P(SecretTest, ALaterEpochDoesNotUndoARevocation) {
  io::Descriptor old = Parsed(owner_.region);
  ASSERT_OK(owner_.agent.Revoke("guest"));
  EXPECT_TRUE(Fails(guest_.agent.Attach(old.Serialize()), kPermissionDenied, "revoked this peer"));
  old.pass.epoch = Parsed(owner_.region).pass.epoch;
  EXPECT_TRUE(Fails(guest_.agent.Attach(old.Serialize()), kPermissionDenied, "no such descriptor"));
  EXPECT_OK(guest_.agent.Attach(owner_.region.Descriptor()));
}

TEST_P(SecretTest, AnInquiryOnThisNodeDoesNotTellTheToken) {
  MessageSocket socket(ConnectLocal(absl::StrCat("mori/", owner_.agent.address(), "/")).value());
  ASSERT_OK(Prove(socket, {}, Deadline(kLong)));
  socket.Send(io::Hello().Serialize());
  const Message answer = socket.Await(Deadline(kLong)).value();
  EXPECT_EQ(io::Welcome::Parse(answer).value().identity.name, "owner");
  EXPECT_THAT(answer.bytes, Not(HasSubstr(kToken)));
}

TEST_P(SecretTest, AListenerAtAnotherPortLearnsNoTokenAndCannotPassAProofOn) {
  const Fd listener = ListenTcp({"127.0.0.1"}).value();
  const std::string mistyped = absl::StrCat("127.0.0.1:", PortOf(listener).value());
  auto connected =
      std::async(std::launch::async, [&] { return guest_.agent.Connect(mistyped, kToken); });
  const Deadline deadline(kLong);
  ASSERT_TRUE(WaitFor(listener, POLLIN, deadline));
  MessageSocket ends[] = {
      MessageSocket(Accept(listener).value()),
      MessageSocket(ConnectTcp(Address::Parse(owner_.agent.address()).value(), deadline).value())};
  for (int step = 0; step < 4; ++step) {
    const Message message = ends[step % 2].Await(deadline).value();
    EXPECT_THAT(message.bytes, Not(HasSubstr(kToken)));
    ends[1 - step % 2].Send(message);
  }
  EXPECT_TRUE(Fails(connected.get(), kPermissionDenied, "token is wrong"));
}

// If it did, an agent that claims another's id would be sent the proofs that are for the other.
TEST(SessionTest, ADescriptorTakesOnlyASessionWithItsOwnAddress) {
  const Agents agents(8, {}, {.link = LinkChoice::kTcp});
  const Fd nobody = ReserveTcp({"127.0.0.1"}).value();
  io::Descriptor elsewhere = Parsed(agents.b.region);
  elsewhere.address.port = PortOf(nobody).value();
  EXPECT_TRUE(Fails(agents.a.agent.Attach(elsewhere.Serialize()), kUnavailable, "the agent at"));
}

}  // namespace
}  // namespace mori::testing
