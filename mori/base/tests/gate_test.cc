#include "mori/base/gate.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include <map>
#include <thread>

#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr auto kDenied = absl::StatusCode::kPermissionDenied;
constexpr char kSecret[] = "the secret of this job";
constexpr char kNonce[] = "0123456789abcdef0123456789abcdef";
constexpr char kWrong[] = "Nthe token is wrong";
constexpr int kCapacity = 256;

Deadline Soon() { return Deadline(absl::Seconds(10)); }
std::string Next(MessageSocket& socket) { return socket.Await(Soon()).value().bytes; }

// A Proof, and the other end of its socket, where the test plays the listener.
struct MockListener {
  explicit MockListener(Credential credential = {kSecret}) : proof(std::move(credential)) {
    int fds[2] = {-1, -1};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    client = MessageSocket(Fd(fds[0]));
    socket = MessageSocket(Fd(fds[1]));
    EXPECT_FALSE(proof.Advance(client).value());
    hello = Next(socket);
  }

  absl::StatusOr<bool> Say(const std::string& message) {
    socket.Send({message});
    return proof.Advance(client);
  }
  std::string ResponseTo(const std::string& challenge) {
    EXPECT_FALSE(Say(challenge).value());
    return Next(socket);
  }

  Proof proof;
  MessageSocket client{Fd()};
  MessageSocket socket{Fd()};
  std::string hello;
};

class GateTest : public ::testing::Test {
 protected:
  MessageSocket Dial() { return MessageSocket(ConnectLocal(name_).value()); }

  void Admit() {
    std::vector<Gate::Admitted> more = gate_.Admit().value();
    std::ranges::move(more, std::back_inserter(admitted_));
  }

  // Runs both ends of a handshake in this thread.
  absl::Status Shake(MessageSocket& client, const Credential& credential) {
    Proof proof(credential);
    for (const Deadline deadline = Soon(); !deadline.passed(); Admit()) {
      MORI_ASSIGN_OR_RETURN(const bool proved, proof.Advance(client));
      if (proved) return absl::OkStatus();
      WaitFor(client.socket(), POLLIN, Deadline(absl::Milliseconds(1)));
    }
    return absl::DeadlineExceededError("the handshake has not ended");
  }
  absl::Status Shake(const Credential& credential) {
    MessageSocket client = Dial();
    return Shake(client, credential);
  }

  // Gives the gate's answer to a mock client's message.
  std::string Ask(MessageSocket& client, const std::string& message) {
    client.Send({message});
    Admit();
    return Next(client);
  }

  // Moves the gate to a TCP port.
  Address UseTcp(const std::string& secret) {
    Fd listener = ListenTcp({"127.0.0.1", 0}).value();
    Address address{"127.0.0.1", PortOf(listener).value()};
    gate_ = Gate(std::move(listener), secret);
    return address;
  }

  std::map<std::string, std::string> secrets_ = {
      {"", kSecret}, {"twin", kSecret}, {"region", "another"}, {"user", ""}};
  std::string name_ = RandomToken().value();
  Gate gate_{ListenLocal(name_).value(), [this](const std::string& name) {
               return secrets_.contains(name) ? std::optional(secrets_[name]) : std::nullopt;
             }};
  std::vector<Gate::Admitted> admitted_;
};

// The expected value is from Python's hmac module.
TEST(DeriveSecretTest, IsAnHmacOfThePurpose) {
  EXPECT_EQ(DeriveSecret("secret", "purpose"), "90136111d64e29492ac62295b8d00a28");
  EXPECT_NE(DeriveSecret("secret", "a"), DeriveSecret("secret", "b"));
  EXPECT_EQ(DeriveSecret("", "purpose"), "");
}

TEST_F(GateTest, EachSecretOpensOnlyItsOwnName) {
  const std::string longest(kMaxTokenBytes, 'n');
  secrets_[longest] = std::string(kMaxTokenBytes, 's');
  for (const auto& [name, secret] : secrets_) {
    ASSERT_OK(Shake({secret, name}));
    EXPECT_EQ(admitted_.back().name, name);
  }
  EXPECT_TRUE(Fails(Shake({kSecret, "region"}), kDenied, "token is wrong"));
  EXPECT_TRUE(Fails(Shake({"another"}), kDenied, "token is wrong"));
  EXPECT_TRUE(Refused(Shake({kSecret, longest + "n"}), "the length of a secret's name"));
  EXPECT_EQ(admitted_.size(), secrets_.size());
}

TEST_F(GateTest, AWrongTokenIsRefused) {
  const std::string right = kSecret;
  for (const std::string& token : {std::string(), right.substr(1), right + ' ', right + '\0'})
    EXPECT_TRUE(Fails(Shake({token}), kDenied, "token is wrong"));
  EXPECT_TRUE(admitted_.empty());
}

TEST_F(GateTest, AnUnknownNameLooksLikeAWrongSecret) {
  EXPECT_EQ(Shake({"guess", "unknown"}), Shake({"guess", "region"}));
  EXPECT_EQ(Shake({"", "unknown"}), Shake({"", "region"}));
  EXPECT_TRUE(admitted_.empty());
}

TEST_F(GateTest, AMockClientGetsOnlyANonceAndARefusal) {
  for (const char* name : {"", "unknown"}) {
    MessageSocket client = Dial();
    EXPECT_THAT(Ask(client, absl::StrCat("H", kNonce, name)),
                ::testing::MatchesRegex("C[0-9a-f]{32}"));
    EXPECT_EQ(Ask(client, absl::StrCat("R", kNonce)), kWrong);
    EXPECT_TRUE(absl::IsUnavailable(client.Await(Soon()).status()));
  }
  EXPECT_TRUE(admitted_.empty());
}

TEST(ProofTest, AMockListenerNeverSeesTheSecretAndIsRefused) {
  MockListener mock;
  EXPECT_THAT(mock.hello, ::testing::MatchesRegex("H[0-9a-f]{32}"));
  const std::string response = mock.ResponseTo(absl::StrCat("C", kNonce));
  EXPECT_EQ(response.size(), 33);
  EXPECT_THAT(response, Not(HasSubstr(kSecret)));
  EXPECT_TRUE(Fails(mock.Say(absl::StrCat("V", kNonce)), kDenied, "does not know the token"));
  EXPECT_FALSE(mock.socket.Receive().value().has_value());
}

TEST(ProofTest, AClientsOwnMessagesDoNotConvinceIt) {
  MockListener echo;
  EXPECT_TRUE(Fails(echo.Say(echo.hello), kDenied, "malformed"));
  MockListener mock;
  const std::string response = mock.ResponseTo("C" + mock.hello.substr(1));
  EXPECT_TRUE(Fails(mock.Say("V" + response.substr(1)), kDenied, "does not know the token"));
}

TEST_F(GateTest, ARecordedHandshakeOpensNeitherEndAgain) {
  MockListener recorded;
  MessageSocket first = Dial();
  const std::string challenge = Ask(first, recorded.hello);
  const std::string response = recorded.ResponseTo(challenge);
  const std::string verdict = Ask(first, response);
  ASSERT_TRUE(recorded.Say(verdict).value());

  MessageSocket second = Dial();
  EXPECT_NE(Ask(second, recorded.hello), challenge);
  EXPECT_EQ(Ask(second, response), kWrong);
  EXPECT_EQ(admitted_.size(), 1);

  MockListener mock;
  EXPECT_NE(mock.ResponseTo(challenge), response);
  EXPECT_TRUE(Fails(mock.Say(verdict), kDenied, "does not know the token"));
}

TEST_F(GateTest, AListenerHasOneTry) {
  MockListener mock;
  MessageSocket client = Dial();
  const std::string verdict = Ask(client, mock.ResponseTo(Ask(client, mock.hello)));
  EXPECT_FALSE(mock.Say(absl::StrCat("V", kNonce)).ok());
  EXPECT_FALSE(mock.Say(verdict).ok());
}

TEST_F(GateTest, AResponseHoldsOnlyForItsName) {
  MockListener mock;
  MessageSocket client = Dial();
  EXPECT_EQ(Ask(client, mock.ResponseTo(Ask(client, mock.hello + "twin"))), kWrong);
}

TEST_F(GateTest, AnEmptySecretNeverCrossesTcp) {
  const Address address = UseTcp("");
  MessageSocket refusing(ConnectTcp(address, Soon()).value());
  EXPECT_TRUE(Fails(Shake(refusing, {""}), kDenied, "there is no token"));

  // The right response for an empty secret, which anyone can make.
  MockListener mock({""});
  MessageSocket client(ConnectTcp(address, Soon()).value());
  const auto ask = [&](const std::string& message) {
    client.Send({message});
    for (const Deadline deadline = Soon(); !deadline.passed(); Admit())
      if (WaitFor(client.socket(), POLLIN, Deadline(absl::Milliseconds(1)))) break;
    return Next(client);
  };
  EXPECT_EQ(ask(mock.ResponseTo(ask(mock.hello))), kWrong);
  EXPECT_TRUE(admitted_.empty());
}

TEST_F(GateTest, AProofMayStartWhileItsSocketConnects) {
  MessageSocket client(StartConnectingTcp(UseTcp(kSecret)).value());
  EXPECT_OK(Shake(client, {kSecret}));

  const Fd unheard = ReserveTcp({"127.0.0.1", 0}).value();
  MessageSocket refused(StartConnectingTcp({"127.0.0.1", PortOf(unheard).value()}).value());
  EXPECT_TRUE(absl::IsUnavailable(Prove(refused, {kSecret}, Soon())));
}

TEST_F(GateTest, NeitherEndReadsPastTheHandshake) {
  MockListener mock;
  MessageSocket client = Dial();
  client.Send({mock.ResponseTo(Ask(client, mock.hello))});
  ASSERT_EQ(send(client.socket().get(), "frame", 5, 0), 5);
  Admit();
  mock.socket.Send({Next(client)});
  ASSERT_EQ(send(mock.socket.socket().get(), "frame", 5, 0), 5);
  for (int again = 0; again < 2; ++again) EXPECT_TRUE(mock.proof.Advance(mock.client).value());
  for (const MessageSocket* end : {&admitted_.at(0).socket, &mock.client}) {
    char rest[16] = {};
    EXPECT_EQ(recv(end->socket().get(), rest, sizeof(rest), 0), 5);
  }
}

TEST_F(GateTest, ASilentClientHoldsUpNoOther) {
  MessageSocket silent = Dial();
  EXPECT_OK(Shake({kSecret}));
  EXPECT_OK(Shake(silent, {kSecret}));
}

TEST_F(GateTest, AClientThatStopsHalfwayIsRefusedInTime) {
  name_ += "-impatient";
  gate_ = Gate(ListenLocal(name_).value(), kSecret, absl::Milliseconds(20));
  MessageSocket client = Dial();
  EXPECT_EQ(Ask(client, absl::StrCat("H", kNonce))[0], 'C');
  while (const std::optional<Deadline> deadline = gate_.deadline()) {
    poll(nullptr, 0, deadline->PollMilliseconds());
    Admit();
  }
  EXPECT_EQ(Next(client), "Nno token was proved in 20ms");
}

TEST_F(GateTest, ManySilentClientsTakeFewDescriptorsAndDoNotShutOthersOut) {
  std::vector<MessageSocket> silent;
  for (int i = 0; i < kCapacity + 40; ++i) {
    silent.push_back(Dial());
    Admit();
  }
  EXPECT_OK(Shake({kSecret}));
  std::vector<pollfd> entries;
  gate_.AddPollEntries(entries);
  EXPECT_LE(entries.size(), kCapacity + 1);
  EXPECT_TRUE(absl::IsUnavailable(silent.front().Receive().status()));
}

TEST_F(GateTest, MoreClientsThanTheGateHoldsAllGetIn) {
  std::vector<std::pair<MessageSocket, Proof>> clients;
  for (int i = 0; i < kCapacity + 40; ++i) {
    auto& [socket, proof] = clients.emplace_back(Dial(), Proof({kSecret}));
    ASSERT_OK(proof.Advance(socket));
    if (i % 50 == 0 || i >= kCapacity) Admit();
  }
  for (int round = 0; round < 4; ++round) {
    for (auto& [socket, proof] : clients) ASSERT_OK(proof.Advance(socket));
    Admit();
  }
  EXPECT_EQ(admitted_.size(), clients.size());
}

TEST_F(GateTest, AnotherProtocolVersionOrSizeIsRefusedFromItsHeader) {
  const std::string version(reinterpret_cast<const char*>(&kWireVersion), sizeof(kWireVersion));
  const std::pair<std::string, const char*> cases[] = {
      {"GET / HTTP/1.1\r\n", "not a mori program"},
      {std::string("mori\1\0\0\0\6\0\0\0\0\0\0\0", 16), "speaks version 1"},
      {"mori" + version + std::string("\0\0\0\0\0\1\0\0", 8), "over the limit of 512"}};
  for (const auto& [bytes, complaint] : cases) {
    MessageSocket client = Dial();
    ASSERT_EQ(send(client.socket().get(), bytes.data(), bytes.size(), 0), 16);
    Admit();
    EXPECT_THAT(Next(client), HasSubstr(complaint));

    MockListener mock;
    ASSERT_EQ(send(mock.socket.socket().get(), bytes.data(), bytes.size(), 0), 16);
    EXPECT_THAT(std::string(mock.proof.Advance(mock.client).status().message()),
                HasSubstr(complaint));
  }
  EXPECT_TRUE(admitted_.empty());
}

TEST_F(GateTest, LargeMessagesAndDescriptorsArriveWholeAndInOrder) {
  MessageSocket client = Dial();
  ASSERT_OK(Shake(client, {kSecret}));
  MessageSocket& server = admitted_.at(0).socket;
  std::string large(3 << 20, '\0');
  for (size_t i = 0; i < large.size(); ++i) large[i] = static_cast<char>(i % 251);
  const auto file = std::make_shared<const Fd>(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(file->get(), 123), 0);
  client.Send({large});
  client.Send({"", file});
  EXPECT_FALSE(client.flushed());
  const std::jthread flusher([&] { EXPECT_OK(client.Await(Soon())); });

  ASSERT_OK_AND_ASSIGN(const Message first, server.Await(Soon()));
  ASSERT_OK_AND_ASSIGN(const Message second, server.Await(Soon()));
  server.Send({});
  EXPECT_TRUE(first.bytes == large && first.fd == nullptr);
  ASSERT_NE(second.fd, nullptr);
  EXPECT_EQ(lseek(second.fd->get(), 0, SEEK_END), 123);
}

}  // namespace
}  // namespace mori::testing
