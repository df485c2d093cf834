// The overlay and the relays of large groups, with channels that are queues in this process.
#include "mori/bootstrap/relay.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "absl/time/clock.h"
#include "mori/base/portable.h"
#include "mori/bootstrap/group.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

// Rank r is in the process `processes[r]`, and eight processes share a node.
Overlay OverlayOf(const std::vector<int>& processes) {
  std::vector<std::string> nodes;
  std::vector<std::string> names;
  for (const int process : processes) {
    nodes.push_back(absl::StrCat(process / 8));
    names.push_back(absl::StrCat(process * 7919 % 1031));
  }
  return {Nodes(nodes), names};
}

std::vector<int> UpTo(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

TEST(OverlayTest, NoRankOfAnyGroupHasMoreThanTwentyRelays) {
  for (int size = 1; size <= kMaxRanks; ++size) {
    const Overlay overlay = OverlayOf(UpTo(size));
    int relays = 0;
    int off_node = 0;
    for (int peer = 1; peer < size; ++peer) {
      relays += overlay.AreRelays(0, peer) ? 1 : 0;
      off_node += overlay.AreNeighbours(0, peer) && !overlay.ShareNode(0, peer) ? 1 : 0;
      ASSERT_TRUE(overlay.relays() || overlay.AreNeighbours(0, peer));
    }
    // Where the size is no power of two, the two longest steps reach different ranks.
    ASSERT_LE(std::max(relays, off_node), size == kMaxRanks ? 19 : 20) << size;
  }
}

TEST(OverlayTest, TheSameProcessesHaveTheSameConnectionsInAnyOrder) {
  std::vector<int> processes = UpTo(100);
  const Overlay first = OverlayOf(processes);
  std::ranges::shuffle(processes, std::mt19937(1));
  const Overlay second = OverlayOf(processes);
  for (int a = 0; a < 100; ++a) {
    for (int b = 0; b < a; ++b) {
      ASSERT_EQ(second.AreNeighbours(a, b), first.AreNeighbours(processes[a], processes[b]));
      ASSERT_EQ(second.Opens(a, b), first.Opens(processes[a], processes[b]));
    }
  }
}

// Ranks whose channels deliver in a random order among themselves.
class Network {
 public:
  static constexpr size_t kRoom = 4;  // the messages in a channel, beyond which it is filling up

  struct Rank final : Relay::Channels {
    Rank(Network& all, int own) : network(all), rank(own), relay(all.overlay, own, *this) {}

    bool Send(int peer, const Payload& payload, bool droppable) override {
      if (droppable && network.ranks[peer]->inbox[rank].size() >= kRoom) return false;
      ++sent;
      network.ranks[peer]->inbox[rank].push_back(payload.bytes);
      return true;
    }
    void Open(int peer) override { opening.push_back(peer); }

    Network& network;
    int rank;
    Relay relay;
    bool dead = false;
    bool stopped = false;
    int64_t sent = 0;
    std::set<int> open;
    std::vector<int> opening;
    std::map<int, std::deque<std::string>> inbox;  // an empty message is the channel's end
    std::map<int, std::string> heard;              // by origin
  };

  explicit Network(int size) : overlay(OverlayOf(UpTo(size))) {
    for (int rank = 0; rank < size; ++rank) ranks.push_back(std::make_unique<Rank>(*this, rank));
    for (int a = 0; a < size; ++a) {
      for (int b = 0; b < a; ++b) {
        if (overlay.AreNeighbours(a, b)) Join(a, b);
      }
    }
  }

  void Kill(int rank) {
    ranks[rank]->dead = true;
    for (const int peer : ranks[rank]->open) ranks[peer]->inbox[rank].emplace_back();
  }

  // Lets every running rank read some of its channels. Returns whether any had something to read.
  bool Step(bool tick) {
    bool busy = false;
    for (const std::unique_ptr<Rank>& one : ranks) {
      if (!one->dead && !one->stopped) busy |= Serve(*one, tick);
    }
    return busy;
  }
  void Settle() {
    while (Step(/*tick=*/false)) {
    }
  }

  const Overlay overlay;
  std::vector<std::unique_ptr<Rank>> ranks;
  std::mt19937 random{1};

 private:
  void Join(int a, int b) {
    for (const auto& [own, peer] : {std::pair(a, b), std::pair(b, a)}) {
      ranks[own]->open.insert(peer);
      ranks[own]->relay.OnOpened(peer);
    }
  }

  bool Serve(Rank& one, bool tick) {
    bool busy = false;
    for (const int peer : std::exchange(one.opening, {})) {
      if (ranks[peer]->dead) one.relay.OnClosed(peer, absl::UnavailableError(""));
      if (!ranks[peer]->dead && !ranks[peer]->stopped) Join(one.rank, peer);
    }
    for (auto& [peer, queue] : one.inbox) {
      busy |= !queue.empty();
      for (; !queue.empty() && random() % 3 != 0; queue.pop_front()) {
        queue.front().empty() ? one.relay.OnClosed(peer, absl::UnavailableError(""))
                              : one.relay.OnMessage(peer, {queue.front()});
      }
    }
    if (tick) one.relay.MendRing();
    for (const Delivery& delivery : one.relay.Flush()) {
      const bool ended = delivery.kind == Delivery::Kind::kEnded;
      const bool closed = delivery.kind == Delivery::Kind::kClosed;
      one.heard[delivery.from] += ended ? "E" : closed ? "C" : delivery.payload.bytes;
    }
    return busy;
  }
};

// Every rank sends two messages. The first `lost` of a random order die in between, the next
// `stopped` are stopped, and the rest must hear all of that, in order.
void ExpectAllIsHeard(int size, int lost, int stopped) {
  Network network(size);
  std::vector<int> order = UpTo(size);
  std::ranges::shuffle(order, network.random);
  for (const int rank : order) network.ranks[rank]->relay.Broadcast({"1"});
  // With few losses, the first messages are still on their way.
  lost + stopped < 10 ? static_cast<void>(network.Step(/*tick=*/false)) : network.Settle();
  std::map<int, std::string> wanted;
  for (int i = 0; i < size; ++i) {
    Network::Rank& one = *network.ranks[order[i]];
    wanted[one.rank] = i < lost ? "1E" : i < lost + stopped ? "1" : "12";
    one.stopped = i >= lost && i < lost + stopped;
    if (i < lost) network.Kill(one.rank);
    if (i >= lost + stopped) one.relay.Broadcast({"2"});
  }
  const Deadline deadline(absl::Seconds(30));
  for (int i = lost + stopped; i < size; ++i) {
    Network::Rank& one = *network.ranks[order[i]];
    one.heard[one.rank] = "12";
    while (one.heard != wanted && !deadline.passed()) {
      if (!network.Step(/*tick=*/true)) absl::SleepFor(absl::Milliseconds(5));
    }
    ASSERT_EQ(one.heard, wanted) << "rank " << one.rank;
  }
}

TEST(RelayTest, FewerFaultsThanARankHasRelaysLoseNoMessage) { ExpectAllIsHeard(128, 4, 5); }
TEST(RelayTest, TheRingIsMendedAfterMostRanksHaveDied) { ExpectAllIsHeard(128, 120, 0); }
TEST(RelayTest, TheRingIsMendedAroundStoppedRanksToo) { ExpectAllIsHeard(128, 108, 1); }

TEST(RelayTest, RecordsForAStoppedRankLeaveRoomInItsChannelsAndComeLater) {
  Network network(64);
  Network::Rank& stopped = *network.ranks[0];
  stopped.stopped = true;
  for (int rank = 1; rank < 64; ++rank) {
    network.ranks[rank]->relay.Broadcast({"1"});
    network.Settle();
  }
  for (const auto& [peer, queue] : stopped.inbox) EXPECT_LE(queue.size(), Network::kRoom + 1);
  stopped.stopped = false;
  network.Settle();
  for (int rank = 1; rank < 64; ++rank) EXPECT_EQ(stopped.heard[rank], "1");
}

TEST(RelayTest, AnAlarmIsHeardOnceAndBeforeItsRankCloses) {
  Network network(128);
  network.ranks[5]->relay.Alarm("A");
  network.ranks[5]->relay.Leave();
  network.Kill(5);
  network.Settle();
  for (const std::unique_ptr<Network::Rank>& one : network.ranks) {
    if (one->rank == 5) continue;
    EXPECT_EQ(one->heard[5], "AC");
    EXPECT_LE(one->sent, 2 * std::ssize(one->open));
  }
}

TEST(RelayTest, RanksThatCloseWithAllOfTheirRelaysAreNotSaidToHaveEnded) {
  Network network(64);
  std::map<int, std::string> wanted;
  for (int rank = 1; rank < 64; ++rank) {
    network.ranks[rank]->relay.Leave();
    network.Kill(rank);
    wanted[rank] = "C";
  }
  for (const Deadline deadline(absl::Seconds(30));
       network.ranks[0]->heard.size() < wanted.size() && !deadline.passed();) {
    if (!network.Step(/*tick=*/true)) absl::SleepFor(absl::Milliseconds(5));
  }
  EXPECT_EQ(network.ranks[0]->heard, wanted);
}

// A rank that is no neighbour of rank 0 sends a message and closes, while a channel between the two
// is opening. It learns of that channel only after its goodbye, or never.
void ExpectAGoodbyeDespiteANewChannel(bool learns) {
  Network network(64);
  int far = 1;
  while (network.overlay.AreNeighbours(0, far)) ++far;
  Network::Rank& leaving = *network.ranks[far];
  network.ranks[0]->relay.OnOpened(far);
  leaving.relay.Broadcast({"1"});
  leaving.relay.Leave();
  if (learns) leaving.relay.OnOpened(0);
  for (const std::string& message : std::exchange(network.ranks[0]->inbox[far], {}))
    network.ranks[0]->relay.OnMessage(far, {message});
  network.ranks[0]->relay.OnClosed(far, absl::UnavailableError(""));
  network.Kill(far);
  network.Settle();
  for (const std::unique_ptr<Network::Rank>& one : network.ranks)
    EXPECT_EQ(one->heard[far], one->rank == far ? "" : "1C") << "rank " << one->rank;
}

TEST(RelayTest, AChannelThatARankNeverKnewOfSaysNothingOfItsEnd) {
  ExpectAGoodbyeDespiteANewChannel(/*learns=*/false);
}
TEST(RelayTest, AChannelThatOpensAfterAGoodbyeGetsItToo) {
  ExpectAGoodbyeDespiteANewChannel(/*learns=*/true);
}

// In the worst case for batching, the ranks' notices are spread evenly over their interval.
TEST(RelayTest, BehindALateRankNoneOfTheLargestGroupSendsSeventyMessagesASecond) {
  Network network(kMaxRanks);
  for (int pass = 0; pass < Group::kPassesPerInterval; ++pass) {
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      if (rank % Group::kPassesPerInterval == pass) network.ranks[rank]->relay.Notify("W");
      network.ranks[rank]->relay.PassNoticesOn();
    }
    network.Settle();
  }
  const double seconds = absl::ToDoubleSeconds(Group::NoticeInterval(kMaxRanks, kDefaultTimeout));
  for (const std::unique_ptr<Network::Rank>& one : network.ranks) {
    ASSERT_LT(one->sent, 70 * seconds);
    ASSERT_TRUE(one->rank == 0 || one->heard[0] == "W");
  }
}

}  // namespace
}  // namespace mori::testing
