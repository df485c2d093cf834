// What comes over a connection: both sides of an agent's session.
// Each runs on a pair of sockets, with memory whose bounds AddressSanitizer knows.
#include <sys/socket.h>

#include <mutex>

#include "absl/strings/str_replace.h"
#include "mori/base/message_socket.h"
#include "mori/io/session/initiator.h"
#include "mori/io/session/target.h"
#include "mori/net/tcp/frame.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

using Seeds = std::vector<std::string>;
using net::Frame;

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
// Regions' keys change, so these words stand for them in the input, and for the proofs of their
// passes.
constexpr char kWritable[] = "WKEY";
constexpr char kReadOnly[] = "RKEY";
std::string ProofOf(const std::string& key) { return key.substr(0, 1) + std::string(31, '?'); }

std::string Record(char connection, const std::string& bytes) {
  return std::string{connection, static_cast<char>(bytes.size())} + bytes;
}
std::string Int(int64_t value) { return BytesOf(value); }
std::string Frames(const std::string& head) {
  return Record('d', BytesOf(static_cast<net::HeadSize>(head.size())) + head);
}

class Conversation {
 public:
  io::SessionSetup SessionSetup() {
    return {.loop = loop_,
            .control = MessageSocket(std::move(control_.product)),
            .data = MessageSocket(std::move(data_.product)),
            .on_notification = [](const std::string& bytes, absl::FunctionRef<void()> confirm) {
              if (bytes.empty()) return absl::ResourceExhaustedError("the inbox is full");
              confirm();
              return absl::OkStatus();
            }};
  }

  // Feeds the records of `input` to `session`, and returns whether it has accepted all of them.
  bool Play(absl::string_view input, io::Session& session, absl::FunctionRef<void()> after) {
    session.Run([](io::Session& /*session*/) {});
    const std::scoped_lock lock(*loop_);
    while (input.size() >= 2 && !session.closed()) {
      const absl::string_view bytes = input.substr(2, static_cast<uint8_t>(input[1]));
      input[0] == 'c' ? control_.peer.Send({std::string(bytes)}) : data_.Write(bytes);
      input.remove_prefix(2 + bytes.size());
      loop_->Step();
      after();
      loop_->Step();
    }
    const bool accepted = Accepted(session.failure());
    session.Close(absl::CancelledError("the input has ended"), absl::OkStatus());
    control_.peer = MessageSocket(Fd());
    loop_->Step();
    Require(session.Settled(), "a closed session lets go of its memory");
    return accepted;
  }

 private:
  static std::shared_ptr<net::Loop> TheLoop() {
    static const auto* const kLoop = new std::shared_ptr(net::Loop::Start().value());
    return *kLoop;
  }

  const std::shared_ptr<net::Loop> loop_ = TheLoop();
  Sockets control_;
  Sockets data_;
};

struct HostBuffer {
  explicit HostBuffer(bool writable)
      : buffer(io::Buffer::Wrap(bytes.data(), kBytes, nullptr, writable).value()) {}

  std::string Key() const { return BytesOf(buffer->start().key); }
  bool IsUntouched() const { return std::ranges::count(bytes, 'x') == kBytes; }

  std::vector<char> bytes = std::vector<char>(kBytes, 'x');
  std::shared_ptr<io::Buffer> buffer;
};

bool ServeRequests(const std::string& input) {
  const HostBuffer writable(true);
  const HostBuffer read_only(false);
  const auto directory = std::make_shared<io::Directory>("secret");
  std::vector<std::pair<std::string, std::string>> words;
  for (const auto& [word, own] :
       {std::pair(kWritable, &writable), std::pair(kReadOnly, &read_only)}) {
    directory->Add(own->buffer);
    words.emplace_back(word, own->Key());
    words.emplace_back(ProofOf(word), directory->PassFor(*own->buffer).ProofFor(""));
  }
  Conversation conversation;
  const auto target = io::Target::Create(conversation.SessionSetup(), directory).value();
  const bool accepted = conversation.Play(absl::StrReplaceAll(input, words), *target, [] {});
  Require(read_only.IsUntouched(), "a read-only region is not written");
  Require(writable.IsUntouched() || input.find(ProofOf(kWritable)) != std::string::npos,
          "a region is not written without its proof");
  return accepted;
}

Seeds Requests() {
  using enum Frame::Kind;
  const auto request = [](const std::string& key, Frame frame, const char* payload) {
    std::memcpy(&frame.key, key.data(), sizeof(frame.key));
    return Record('c', Int(3) + key + std::string(4, 0) + Int(0) + Int(32) + ProofOf(key)) +
           Frames(BytesOf(frame) + payload);
  };
  return {request(kWritable, {.kind = kPut, .address = kBytes - 3, .value = 3}, "abc"),
          request(kReadOnly, {.kind = kPut, .value = 3}, "abc"),
          request(kReadOnly, {.kind = kGet, .value = kBytes}, ""),
          request(kWritable, {.kind = kFetch, .detail = 1, .word_bytes = 8, .address = 8}, ""),
          Record('c', Int(1) + Int(2) + "hi") + Record('c', Int(7) + Int(1)),
          Record('c', Int(9)) + Record('c', Int(1) + Int(0))};
}

// Once a region is granted, the initiator starts a read and a write, and sends a notification.
bool TakeReplies(const std::string& input) {
  const HostBuffer local(true);
  Conversation conversation;
  const auto initiator = io::Initiator::Create(conversation.SessionSetup(), {}).value();
  const std::shared_ptr<io::RemoteBuffer> remote = initiator->Attach({1, 0, "secret"});
  int started = 0;
  int finished = 0;
  const bool accepted = conversation.Play(input, *initiator, [&] {
    if (started > 0 || !remote->answered || !remote->status.ok()) return;
    for (const io::Op op : {io::Op::kRead, io::Op::kWrite}) {
      const auto work = std::make_shared<io::Work>(std::make_shared<io::Plan>(
          io::Plan{op, {{local.buffer, remote, {{kBytes - 4, 0, 4}}}}, 4}));
      work->finished = [&](io::Work& ended) { Accepted(ended.status), ++finished; };
      ++started;
      initiator->Start(work);
    }
    ++started;
    initiator->Notify("done", [&](const absl::Status& answer) { Accepted(answer), ++finished; });
  });
  Require(finished == started, "each work and notification ends once");
  Require(std::ranges::count(local.bytes, 'x') >= kBytes - 4, "only the piece is written");
  return accepted;
}

Seeds Replies() {
  const std::string fine = Int(0) + Int(-1) + Int(0);
  const std::string grant = Record(
      'c', Int(5) + Int(1) + fine + Int(9) + Int(1) + Int(0) + Int(0) + Int(0) + fine + Int(0));
  const std::string answers = BytesOf(Frame{.kind = Frame::Kind::kAnswer, .value = 4}) + "abcd" +
                              BytesOf(Frame{.kind = Frame::Kind::kAnswer});
  return {grant + Frames(answers), grant + Record('c', Int(6) + Int(1)),
          grant + Record('c', Int(8) + fine),
          grant + Record('c', Int(8) + Int(8) + Int(-1) + Int(4) + "full"),
          Record('c', Int(6) + Int(1)) + grant};
}

const bool kAdded = AddFuzzTargets(
    {{"agent_requests", {ServeRequests, Requests}}, {"agent_replies", {TakeReplies, Replies}}});

}  // namespace
}  // namespace mori::testing
