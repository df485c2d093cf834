// What ranks send to the hub, and to each other's control planes and relays, once they have proved
// the token.
#include <sys/socket.h>

#include <string>
#include <vector>

#include "mori/base/socket.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/control_plane.h"
#include "mori/bootstrap/hub.h"
#include "mori/bootstrap/relay.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

bool ReadHubRequest(const std::string& input) {
  const absl::StatusOr<HubRequest> request = HubRequest::Read(input);
  if (!Accepted(request)) return false;
  Require(request->rank >= 0 && request->rank < request->size, "a rank is in its job");
  Require(request->Write() == input, "a request has one encoding");
  return true;
}

std::vector<std::string> HubRequests() {
  return {HubRequest{1, 3, 2, absl::Seconds(5), "process", "caller", "bytes"}.Write()};
}

bool ReadHubReply(const std::string& input) {
  const absl::StatusOr<HubReply> reply = HubReply::Read(input, 2);
  if (!reply.ok()) return false;
  Require(reply->all.empty() || reply->all.size() == 2, "a result has every rank's bytes");
  Require(reply->wait <= absl::Seconds(2), "a visitor comes back soon");
  return true;
}

std::vector<std::string> HubReplies() {
  return {HubReply{{"first", "second"}}.Write(),
          HubReply{{}, {"::1", 1234}, absl::Milliseconds(30)}.Write()};
}

// One of eight ranks, each on a node of its own. It records what it sends to rank 0.
class RelayingRank final : private Relay::Channels {
 public:
  explicit RelayingRank(int rank) : relay(TheOverlay(), rank, *this) {
    for (int peer = 0; peer < 8; ++peer) {
      if (peer != rank && TheOverlay().AreNeighbours(rank, peer)) relay.OnOpened(peer);
    }
  }

  std::string sent;
  Relay relay;

 private:
  static const Overlay& TheOverlay() {
    static const auto* const kOverlay = [] {
      const std::vector<std::string> names = {"0", "1", "2", "3", "4", "5", "6", "7"};
      return new Overlay(Nodes(names), names);
    }();
    return *kOverlay;
  }

  bool Send(int peer, const Payload& payload, bool /*droppable*/) override {
    Require(peer >= 0 && peer < 8, "a relay sends to ranks of its group");
    if (peer == 0) sent += payload.bytes;
    return true;
  }
  void Open(int peer) override { Require(peer >= 0 && peer < 8, "a relay dials its group"); }
};

bool TakeRecords(const std::string& input) {
  RelayingRank rank(0);
  rank.relay.OnMessage(1, {input});
  rank.relay.MendRing();
  bool accepted = true;
  std::vector<bool> left(8);
  for (const Delivery& delivery : rank.relay.Flush()) {
    Require(delivery.from > 0 && delivery.from < 8, "a delivery is from a peer");
    if (delivery.kind == Delivery::Kind::kAlarm) continue;
    Require(!left[delivery.from], "nothing comes from a rank that has left");
    left[delivery.from] = delivery.kind >= Delivery::Kind::kClosed;
    accepted &= Accepted(delivery.problem);
  }
  return accepted;
}

std::vector<std::string> Records() {
  RelayingRank far(3);
  far.relay.OnOpened(0);
  far.relay.Broadcast({"relayed"});
  RelayingRank near(1);
  near.relay.OnMessage(3, {far.sent});
  near.relay.Flush();
  near.relay.Broadcast({"message"});
  near.relay.SendOnNode(0, "private");
  near.relay.Notify("notice");
  near.relay.Alarm("alarm");
  near.relay.Leave();
  return {near.sent};
}

constexpr char kGroupSecret[] = "the group's secret";

// Rank 0 of four.
class ServedRank final : public ControlPlane::Client {
 public:
  void Serve(std::vector<ControlPlane::Event> events, bool /*tick*/) override {
    using Kind = ControlPlane::Event::Kind;
    for (const ControlPlane::Event& event : events) {
      Require(event.peer > 0 && event.peer < 4, "an event is about a peer");
      Require(open[event.peer] == (event.kind != Kind::kOpened), "events are of open channels");
      open[event.peer] = event.kind != Kind::kClosed;
      has_message |= event.kind == Kind::kMessage;
      is_refused |= !Accepted(event.why) && !absl::IsUnavailable(event.why);
    }
  }

  std::vector<bool> open = std::vector<bool>(4);
  bool has_message = false;
  bool is_refused = false;
};

bool TakeFrames(const std::string& input) {
  ServedRank rank;
  const std::shared_ptr<ControlPlane> plane = ControlPlane::Get().value();
  ControlPlane::Member* const member =
      plane->Add(rank, kGroupSecret, 0, 4, kDefaultTimeout).value();
  MessageSocket socket(ConnectLocal("mori-" + plane->id()).value());
  const Deadline deadline(absl::Seconds(30));
  const Credential credential{DeriveSecret(kGroupSecret, "control"),
                              DeriveSecret(kGroupSecret, "control's name")};
  Require(Prove(socket, credential, deadline).ok(), "a rank of the group gets in");
  send(socket.socket().get(), input.data(), input.size(), MSG_NOSIGNAL);
  shutdown(socket.socket().get(), SHUT_WR);
  while (socket.Await(deadline).ok()) {
  }
  Require(!deadline.passed(), "a connection that has ended is closed");
  plane->Remove(*member);
  Require(rank.open == std::vector<bool>(4), "channels end with their connection");
  return rank.has_message && !rank.is_refused;
}

std::vector<std::string> Frames() {
  enum : uint8_t { kOpen, kAccept, kData, kClose };
  const auto frame = [](const std::string& payload, int channel, int kind) {
    const std::string bytes = payload + WireWriter().Int(channel).Int(kind).Take();
    return absl::StrCat("mori", BytesOf(kWireVersion), BytesOf(std::ssize(bytes)), bytes);
  };
  const auto request = [](int peer) {
    return WireWriter().String(DeriveSecret(kGroupSecret, "control's tag")).Int(peer).Int(0).Take();
  };
  return {absl::StrCat(frame(request(1), 0, kOpen), frame(request(3), 1, kOpen),
                       frame("", 1, kAccept), frame("message", 0, kData), frame("", 0, kClose))};
}

const bool kAdded = AddFuzzTargets({{"control_frames", {TakeFrames, Frames}},
                                    {"hub_request", {ReadHubRequest, HubRequests}},
                                    {"hub_reply", {ReadHubReply, HubReplies}},
                                    {"relay_records", {TakeRecords, Records}}});

}  // namespace
}  // namespace mori::testing
