#include "mori/base/gate.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include <thread>

#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

Deadline Soon() { return Deadline(absl::Seconds(10)); }

class GateTest : public ::testing::Test {
 protected:
  MessageSocket Dial() { return MessageSocket(ConnectLocal(name_).value()); }
  size_t Admitted() { return gate_.Admit().value().size(); }

  std::string name_ = RandomToken().value();
  Gate gate_{ListenLocal(name_).value(), "secret"};
};

TEST_F(GateTest, ASilentClientHoldsUpNoOther) {
  MessageSocket silent = Dial();
  MessageSocket good = Dial();
  PresentToken(good, "secret");
  EXPECT_EQ(Admitted(), 1);
  EXPECT_OK(AwaitVerdict(good, Soon()));
  EXPECT_TRUE(absl::IsDeadlineExceeded(AwaitVerdict(silent, Deadline(absl::Milliseconds(1)))));
  PresentToken(silent, "secret");
  EXPECT_EQ(Admitted(), 1);
}

TEST_F(GateTest, AWrongTokenIsRefused) {
  for (const char* token : {"", "secre", "secret ", "Secret"}) {
    MessageSocket client = Dial();
    PresentToken(client, token);
    EXPECT_EQ(Admitted(), 0);
    EXPECT_TRUE(
        Fails(AwaitVerdict(client, Soon()), absl::StatusCode::kPermissionDenied, "token is wrong"));
  }
}

TEST_F(GateTest, AnotherProtocolVersionOrSizeIsRefusedFromItsHeader) {
  const std::pair<std::string, const char*> cases[] = {
      {"GET / HTTP/1.1\r\n", "not a mori program"},
      {std::string("mori\1\0\0\0\6\0\0\0\0\0\0\0", 16), "speaks version 1"},
      {std::string("mori\3\0\0\0\0\0\0\0\0\1\0\0", 16), "over the limit of 256"}};
  for (const auto& [bytes, complaint] : cases) {
    MessageSocket client = Dial();
    ASSERT_EQ(send(client.socket().get(), bytes.data(), bytes.size(), 0), 16);
    EXPECT_EQ(Admitted(), 0);
    EXPECT_TRUE(
        Fails(AwaitVerdict(client, Soon()), absl::StatusCode::kPermissionDenied, complaint));
  }
}

TEST_F(GateTest, LargeMessagesAndDescriptorsArriveWholeAndInOrder) {
  MessageSocket client = Dial();
  PresentToken(client, "secret");
  std::vector<MessageSocket> servers = gate_.Admit().value();
  ASSERT_OK(AwaitVerdict(client, Soon()));
  std::string large(3 << 20, '\0');
  for (size_t i = 0; i < large.size(); ++i) large[i] = static_cast<char>(i % 251);
  const auto file = std::make_shared<const Fd>(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(file->get(), 123), 0);
  client.Send({large});
  client.Send({"", file});
  EXPECT_FALSE(client.flushed());
  const std::jthread flusher([&] { EXPECT_OK(client.Await(Soon())); });

  ASSERT_OK_AND_ASSIGN(const Message first, servers.at(0).Await(Soon()));
  ASSERT_OK_AND_ASSIGN(const Message second, servers.at(0).Await(Soon()));
  servers.at(0).Send({});
  EXPECT_TRUE(first.bytes == large && first.fd == nullptr);
  ASSERT_NE(second.fd, nullptr);
  EXPECT_EQ(lseek(second.fd->get(), 0, SEEK_END), 123);
}

}  // namespace
}  // namespace mori::testing
