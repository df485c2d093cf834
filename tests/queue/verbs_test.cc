// The queues' suite through the proxy over Soft-RoCE, on the guest's first cable.
#include "mori/queue/tests/fixture.h"
#include "mori/verbs/context.h"

namespace mori::testing {
namespace {

constexpr ProviderType kProxy = ProviderType::kProxy;

RdmaDeviceContext Open(const std::string& name) {
  return RdmaContext::Create()->FindRdmaDevice(name)->CreateRdmaDeviceContext().value();
}

std::unique_ptr<EndpointFactory> NewVerbsFactory() {
  return NewFactoryOf(QueueContext::On(Open("rxe0")), QueueContext::On(Open("rxe1")));
}

INSTANTIATE_TEST_SUITE_P(, QueueTest,
                         ::testing::Values(Setting{"cpu", "verbs", NewVerbsFactory, true}),
                         SettingName);

TEST(VerbsQueueTest, TheSelfTestPassesThroughTheProxyAndRefusesDirectQueues) {
  const QueueContext context = QueueContext::On(Open("rxe0"));
  EXPECT_OK(context.SelfTest());
  EXPECT_TRUE(Fails(context.CreateEndpoint({.direct = true}), absl::StatusCode::kUnimplemented,
                    "kernels cannot drive rxe0"));
}

TEST(VerbsQueueTest, ThePeerCanBeAnRdmaEndpoint) {
  const QueueContext context = QueueContext::On(Open("rxe0"));
  std::string inbox = ".....";
  ASSERT_OK_AND_ASSIGN(const QueueRegion region, context.Register(inbox.data(), 5));
  ASSERT_OK_AND_ASSIGN(const QueueEndpoint queue, context.CreateEndpoint());
  const RdmaDeviceContext nic = Open("rxe1");
  ASSERT_OK_AND_ASSIGN(const RdmaEndpoint plain, nic.CreateRdmaEndpoint({}));
  ASSERT_OK(queue.Connect(plain.handle().Serialize()));
  ASSERT_OK(nic.ConnectEndpoint(plain, RdmaEndpointHandle::Parse(queue.Handle()).value()));

  const ReceiveTicket ticket = PostRecv<kProxy>(queue.view(), region.local, 5);
  ASSERT_OK(plain.Execute({.op = RdmaOp::kSend, .bytes = 5, .inline_data = "hello"}));
  EXPECT_EQ(PollCq<kProxy>(queue.view(), ticket).bytes, 5);
  EXPECT_EQ(inbox, "hello");
}

}  // namespace
}  // namespace mori::testing
