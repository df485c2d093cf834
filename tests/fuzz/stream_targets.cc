// What comes over a connection: both sides of an agent's session, and a proxy's frames.
// Each runs on a pair of sockets, with memory whose bounds AddressSanitizer knows.
#include <sys/socket.h>

#include "absl/strings/str_replace.h"
#include "mori/base/message_socket.h"
#include "mori/proxy/path.h"
#include "mori/transport/establish.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

using Seeds = std::vector<std::string>;
using transport::Extent;
using transport::Request;

constexpr int64_t kBytes = 600;

struct Sockets {
  Sockets() {
    int fds[2];
    Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0, "a pair of sockets");
    product = Fd(fds[0]);
    peer = MessageSocket(Fd(fds[1]));
  }
  void Write(absl::string_view bytes) const {
    send(peer.socket().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }

  Fd product;
  MessageSocket peer{Fd()};
};

// A session's input is a list of records. Each has 'c' for a message on the control connection or
// else 'd' for bytes on the data connection, then its length in one byte, and then its bytes.
// Regions' keys are random, so these two words stand for them in the input.
constexpr char kWritable[] = "WRITABLE";
constexpr char kReadOnly[] = "READONLY";

std::string Record(char connection, const std::string& bytes) {
  return std::string{connection, static_cast<char>(bytes.size())} + bytes;
}
std::string Int(int64_t value) { return BytesOf(value); }

class Conversation {
 public:
  transport::SessionSetup SessionSetup() {
    return {.control = MessageSocket(std::move(control_.product)),
            .data = MessageSocket(std::move(data_.product)),
            .on_notification = [](const std::string& bytes, absl::FunctionRef<void()> confirm) {
              if (bytes.empty()) return absl::ResourceExhaustedError("the inbox is full");
              confirm();
              return absl::OkStatus();
            }};
  }

  // Feeds the records of `input` to `session`, and returns whether it has accepted all of them.
  bool Play(absl::string_view input, transport::Session& session, absl::FunctionRef<void()> after) {
    while (input.size() >= 2) {
      const absl::string_view bytes = input.substr(2, static_cast<uint8_t>(input[1]));
      input[0] == 'c' ? control_.peer.Send({std::string(bytes)}) : data_.Write(bytes);
      input.remove_prefix(2 + bytes.size());
      session.Progress();
      after();
    }
    const bool accepted = Accepted(session.failure());
    session.Close(absl::CancelledError("the input has ended"), absl::OkStatus());
    session.Progress();
    Require(session.Settled(), "a closed session lets go of its memory");
    return accepted;
  }

 private:
  Sockets control_;
  Sockets data_;
};

struct HostBuffer {
  explicit HostBuffer(bool writable)
      : buffer(transport::Buffer::Wrap(bytes.data(), kBytes, nullptr, writable).value()) {}

  std::vector<char> bytes = std::vector<char>(kBytes, 'x');
  std::shared_ptr<transport::Buffer> buffer;
};

bool ServeRequests(const std::string& input) {
  const HostBuffer writable(true);
  const HostBuffer read_only(false);
  transport::Directory directory;
  directory.Add(writable.buffer);
  directory.Add(read_only.buffer);
  Conversation conversation;
  transport::Target target(conversation.SessionSetup(), directory);
  const bool accepted =
      conversation.Play(absl::StrReplaceAll(input, {{kWritable, BytesOf(writable.buffer->key())},
                                                    {kReadOnly, BytesOf(read_only.buffer->key())}}),
                        target, [] {});
  Require(std::ranges::count(read_only.bytes, 'x') == kBytes, "a read-only region is not written");
  return accepted;
}

Seeds Requests() {
  const auto request = [](transport::Op op, const char* key, Extent extent, const char* payload) {
    Request head{static_cast<uint8_t>(op), static_cast<uint8_t>(AtomicOp::kAdd), 0, 1};
    std::memcpy(&head.key, key, sizeof(head.key));
    return Record('c', Int(4) + key + Int(0)) +
           Record('d', BytesOf(head) + BytesOf(extent) + payload);
  };
  return {request(transport::Op::kWrite, kWritable, {kBytes - 3, 3}, "abc"),
          request(transport::Op::kWrite, kReadOnly, {0, 3}, "abc"),
          request(transport::Op::kRead, kReadOnly, {0, kBytes}, ""),
          request(transport::Op::kAtomic, kWritable, {8, 8}, ""),
          Record('c', Int(1) + Int(2) + "hi") + Record('c', Int(8) + kWritable),
          Record('c', Int(10)) + Record('c', Int(1) + Int(0))};
}

// Once a region is granted, the initiator starts a read and a write, and sends a notification.
bool TakeReplies(const std::string& input) {
  const HostBuffer local(true);
  Conversation conversation;
  transport::Initiator initiator(conversation.SessionSetup());
  const std::shared_ptr<transport::RemoteBuffer> remote = initiator.Attach(1, 0);
  int started = 0;
  int finished = 0;
  const bool accepted = conversation.Play(input, initiator, [&] {
    if (started > 0 || !remote->answered || !remote->status.ok()) return;
    for (const transport::Op op : {transport::Op::kRead, transport::Op::kWrite}) {
      const auto work = std::make_shared<transport::Work>(std::make_shared<transport::Plan>(
          transport::Plan{op, {{local.buffer, remote, {{kBytes - 4, 0, 4}}}}, 4}));
      work->finished = [&](transport::Work& ended) { Accepted(ended.status), ++finished; };
      ++started;
      initiator.Start(work);
    }
    ++started;
    initiator.Notify("done", [&](const absl::Status& answer) { Accepted(answer), ++finished; });
    initiator.Progress();
  });
  Require(finished == started, "each work and notification ends once");
  Require(std::ranges::count(local.bytes, 'x') >= kBytes - 4, "only the piece is written");
  return accepted;
}

Seeds Replies() {
  const std::string grant = Record('c', Int(6) + Int(1) + Int(0) + Int(-1) + Int(0) + Int(9) +
                                            Int(1) + Int(0) + Int(0) + Int(0) + Int(0));
  const std::string done = BytesOf(transport::Reply{});
  return {grant + Record('d', done + "abcd" + done), grant + Record('c', Int(7) + Int(1)),
          grant + Record('c', Int(9) + Int(0) + Int(-1) + Int(0)),
          grant + Record('c', Int(9) + Int(8) + Int(-1) + Int(4) + "full"),
          Record('c', Int(7) + Int(1)) + grant};
}

constexpr uint64_t kAddress = 1 << 20;

// The first byte says whether memory is staged, as a GPU's is.
bool TakeFrames(const std::string& input) {
  static auto* const kPinned = new char[proxy::Staging::kPinnedBytes];
  if (input.empty()) return false;
  std::vector<char> memory(kBytes);
  proxy::Staging staging =
      proxy::Staging::Create(*Device::Open("cpu").value(), kPinned, input[0] % 2 == 1).value();
  staging.Expose(kAddress, memory);
  Sockets sockets;
  sockets.Write(absl::string_view(input).substr(1));
  proxy::Path path(0, 1, staging);
  path.conduit() = proxy::TcpConduit(MessageSocket(std::move(sockets.product)));
  return Accepted(path.Receive()) && Accepted(path.Send());
}

Seeds Frames() {
  using enum proxy::Frame::Kind;
  const std::string frames = BytesOf(proxy::Frame{kPut, {}, 0, {}, kAddress + kBytes - 3, 3}) +
                             "abc" + BytesOf(proxy::Frame{kStore, {}, 4, {}, kAddress, 7}) +
                             BytesOf(proxy::Frame{kFetch, AtomicOp::kAdd, 8, {}, kAddress + 8, 1}) +
                             BytesOf(proxy::Frame{kGet, {}, 0, {}, kAddress, kBytes}) +
                             BytesOf(proxy::Frame{kQuiet});
  return {"0" + frames, "1" + frames};
}

const bool kAdded = AddFuzzTargets({{"agent_requests", {ServeRequests, Requests}},
                                    {"agent_replies", {TakeReplies, Replies}},
                                    {"proxy_frames", {TakeFrames, Frames}}});

}  // namespace
}  // namespace mori::testing
