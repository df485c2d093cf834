// What comes over a connection's socket: frames, and the messages of its rails. The memory's bounds
// are ones that AddressSanitizer knows.
#include <sys/socket.h>

#include <mutex>

#include "absl/strings/str_split.h"
#include "mori/base/log.h"
#include "mori/net/rails/context.h"
#include "tests/fuzz/target.h"
#include "tests/support/soft_network.h"

namespace mori::testing {
namespace {

using net::Frame;
using net::Topic;

constexpr net::RemoteAddress kPlace{7, 1 << 20};
constexpr int64_t kRegionBytes = 600;
constexpr absl::string_view kBetweenMessages = "|next|";

std::string BatchOf(const std::string& head, const std::string& payloads = "") {
  return BytesOf(static_cast<net::HeadSize>(head.size())) + head + payloads;
}

// Gives `stream` to a connection that awaits the answers to a get and a quiet, and has a put to
// send.
bool TakeStream(const std::string& stream, const net::Nics& nics) {
  static const auto* const kLoop = new std::shared_ptr(net::Loop::Start().value());
  std::vector<char> memory(kRegionBytes);
  std::vector<char> local(300);
  net::RegionTable regions;
  regions.Add(std::make_shared<net::Region>(kPlace, memory, nullptr, RdmaAccess::kReadWrite));
  int fds[2];
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0, "a pair of sockets");
  const Fd peer(fds[1]);
  send(peer.get(), stream.data(), stream.size(), 0);

  const std::scoped_lock lock(**kLoop);
  const auto connection = net::Connection::Create(**kLoop, {.regions = &regions, .nics = nics});
  connection->Start(std::make_unique<net::Socket>(Fd(fds[0])));
  for (const net::OpCode code : {net::OpCode::kGet, net::OpCode::kPut})
    connection->Post({.code = code, .remote = kPlace, .local = local.data(), .bytes = 300});
  connection->Post({.code = net::OpCode::kQuiet});
  absl::Status status;
  for (int turn = 0; turn < 8 && status.ok(); ++turn)
    status = connection->Progress(net::kLongSlice).status();
  Require(connection->completed() <= connection->posted(), "only what was posted completes");
  return Accepted(status);
}

bool TakeFrames(const std::string& input) { return TakeStream(input, {}); }

std::vector<std::string> Frames() {
  using enum Frame::Kind;
  const auto [key, at] = kPlace;
  constexpr auto kAdd = static_cast<uint8_t>(AtomicOp::kAdd);
  return {BatchOf(BytesOf(Frame{kPut, 0, 0, 0, key, at + kRegionBytes - 3, 3}) + "abc" +
                      BytesOf(Frame{kPut, 0, 0, 1, key, at + 16, 5}) +
                      BytesOf(Frame{kStore, 0, 4, 0, key, at, 7}) +
                      BytesOf(Frame{kAtomic, kAdd, 8, 0, key, at + 8, 1}) +
                      BytesOf(Frame{kFetch, kAdd, 8, 0, key, at + 8, 1}) +
                      BytesOf(Frame{kGet, 0, 0, 0, key, at, kRegionBytes}) + BytesOf(Frame{kQuiet}),
                  "defgh"),
          BatchOf(BytesOf(Frame{kAnswer, 0, 0, 1, 0, 0, 300}), std::string(300, 'x')) +
              BatchOf(BytesOf(Frame{kRefusal, 1}) + BytesOf(Frame{kAnswer}))};
}

bool TakeRailMessages(const std::string& input) {
  static const auto* const kNetwork = new SoftNetwork;
  SetLogCallback([](const LogRecord& /*record*/) {}).IgnoreError();
  std::string stream;
  for (const absl::string_view message : absl::StrSplit(input, kBetweenMessages)) {
    stream += BatchOf(absl::StrCat(
        BytesOf(Frame{.kind = Frame::Kind::kMessage, .value = message.size()}), message));
  }
  const bool accepted = TakeStream(stream, kNetwork->Open(0));
  SetLogCallback(nullptr).IgnoreError();
  return accepted;
}

std::vector<std::string> RailMessages() {
  const auto about = [](Topic topic) { return net::RailContext::Compose(topic); };
  const auto [key, at] = std::pair<int64_t, int64_t>(kPlace.key, kPlace.address);
  std::string all = about(Topic::kHello).Int(2).String("0").String("1").Take();
  for (const std::string& message : {
           about(Topic::kOpen).Int(0).Int(1).String("1").Take(),
           about(Topic::kAsk).Int(key).Int(at).Int(8).Int(-1).Take(),
           about(Topic::kOffer)
               .Int(1)
               .Int(key)
               .Int(at)
               .Int(kRegionBytes)
               .Int(1)
               .Int(0)
               .Int(0)
               .Int(0)
               .Int(1)
               .Int(1)
               .Int(0)
               .Int(1)
               .String("5")
               .Take(),
           about(Topic::kRecall).Int(key).Int(at).Take(),
           about(Topic::kReturn).Int(key).Int(at).Take(),
           about(Topic::kUnknown).Take(),
       }) {
    absl::StrAppend(&all, kBetweenMessages, message);
  }
  return {all};
}

const bool kAdded = AddFuzzTargets(
    {{"frames", {TakeFrames, Frames}}, {"rail_messages", {TakeRailMessages, RailMessages}}});

}  // namespace
}  // namespace mori::testing
