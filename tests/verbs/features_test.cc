// Shared receive queues, multicast, masked atomics and task lists.
#include <barrier>
#include <list>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "mori/verbs/atomics.h"
#include "mori/verbs/multicast.h"
#include "mori/verbs/task_list.h"
#include "tests/verbs/soft_roce.h"

namespace mori::testing {
namespace {

using enum RdmaOp;
using enum absl::StatusCode;
using ::testing::ElementsAre;

class SharedReceiveTest : public ::testing::Test {
 protected:
  void SetUp() override {
    for (int i = 0; i < 3; ++i) {
      Connect(
          clients_.emplace_back(OpenSoftRoce(0), 200),
          servers_.emplace_back(context_, 64, RdmaEndpointOptions{.shared_receive_queue = queue_}));
    }
  }

  RdmaDeviceContext context_ = OpenSoftRoce(1);
  RdmaSharedReceiveQueue queue_ =
      context_.CreateSharedReceiveQueue({.buffers = 4, .buffer_bytes = 100}).value();
  std::list<Side> clients_;
  std::list<Side> servers_;
};

TEST_F(SharedReceiveTest, FourBuffersServeAnyNumberOfMessagesInEachSendersOrder) {
  std::map<uint32_t, std::vector<std::string>> expected;
  auto server = servers_.begin();
  for (const Side& client : clients_) {
    for (int bytes = 0; bytes <= 100; bytes += 2) {
      ASSERT_OK(client.end.Post(client.Request(kSend, bytes, 0, bytes)));
      expected[server->end.handle().number].push_back(client.memory.substr(bytes, bytes));
    }
    ++server;
  }
  decltype(expected) got;
  const auto keep = [&](const RdmaMessage& message) {
    EXPECT_OK(message.status);
    got[message.endpoint].emplace_back(message.bytes);
  };
  for (int left = 3 * 51, count = 1; left > 0 && count > 0; left -= count)
    count = queue_.Receive(keep, kPatience).value();
  EXPECT_TRUE(got == expected);
  EXPECT_EQ(queue_.Receive(keep, absl::ZeroDuration()).value(), 0);
  EXPECT_TRUE(Refused(servers_.front().end.Post({.op = kReceive}), "shared receive queue"));
}

TEST_F(SharedReceiveTest, OneSendersMistakeCostsTheOthersNothing) {
  const Side& bad = clients_.front();
  const Side& good = clients_.back();
  EXPECT_FALSE(bad.end.Execute(bad.Request(kSend, 0, 0, 101)).ok());
  RdmaMessage last;
  const auto keep = [&](const RdmaMessage& message) { last = message; };
  ASSERT_EQ(queue_.Receive(keep, kPatience).value(), 1);
  EXPECT_TRUE(Fails(last.status, kFailedPrecondition, "longer than a buffer's 100 bytes"));
  EXPECT_EQ(last.endpoint, servers_.front().end.handle().number);
  servers_.pop_front();
  // All four buffers are there, since nothing refills one meanwhile.
  for (uint32_t i = 0; i < 4; ++i)
    ASSERT_OK(good.end.Execute({.op = kWriteWithImmediate, .immediate = i}));
  EXPECT_EQ(queue_.Receive(keep, kPatience).value(), 4);
  EXPECT_EQ(last.immediate, 3);
}

TEST(SharedBufferTest, SendersThatEndInTheMiddleOfAMessageTakeNoBufferAway) {
  constexpr int kBytes = 8 << 20;
  const RdmaDeviceContext context = OpenSoftRoce(1);
  const auto queue =
      context.CreateSharedReceiveQueue({.buffers = 1, .buffer_bytes = kBytes}).value();
  for (const int bytes : {kBytes, kBytes, kBytes, 1, kBytes, 2}) {
    Side server(context, 64, {.shared_receive_queue = queue});
    Side client(OpenSoftRoce(0), bytes);
    Connect(client, server);
    ASSERT_OK(client.end.Post(client.Request(kSend, 0, 0, bytes)));
    bool came = false;
    const auto take = [&](const RdmaMessage& message) { came |= message.bytes == client.memory; };
    const absl::Duration patience = bytes == kBytes ? absl::Milliseconds(10) : kPatience;
    while (!came && queue.Receive(take, patience).value() > 0) {
    }
    ASSERT_TRUE(came || bytes == kBytes);
  }
}

TEST(MulticastTest, MembersGetMessagesUntilTheyLeave) {
  const auto join = [](int device, const char* group) {
    return RdmaMulticastGroup::Join(OpenSoftRoce(device), {.group = group, .buffers = 4}).value();
  };
  const RdmaMulticastGroup sender = join(0, "239.1.2.3");
  const RdmaMulticastGroup members[] = {join(1, " 239.1.2.3 "), join(1, "239.1.2.3")};
  const RdmaMulticastGroup outsider = join(1, "239.1.2.4");
  const auto next = [&](const RdmaMulticastGroup& group, absl::Duration timeout) {
    std::string bytes = "none";
    EXPECT_OK(group.Receive(
        [&](const RdmaMessage& message) {
          EXPECT_EQ(message.endpoint, sender.number()) << message.status;
          bytes = std::string(message.bytes);
        },
        timeout));
    return bytes;
  };
  for (const int bytes : {0, 1, 100, 1000, 2000, 3000, sender.max_message_bytes()}) {
    const std::string message = RandomBytes(bytes);
    ASSERT_OK(sender.Send(message));
    for (const auto& member : members) ASSERT_TRUE(next(member, kPatience) == message) << bytes;
  }
  members[0].Leave();
  ASSERT_OK(sender.Send("later"));
  EXPECT_EQ(next(members[1], kPatience), "later");
  EXPECT_EQ(next(members[0], absl::Milliseconds(50)), "none");
  EXPECT_EQ(next(outsider, absl::ZeroDuration()), "none");
  EXPECT_TRUE(Fails(members[0].Send(""), kFailedPrecondition, "has left"));
  EXPECT_TRUE(Refused(sender.Send(std::string(4097, ' ')), "must be from 0 to 4096"));
}

TEST(MulticastTest, RefusesAddressesThatDoNotSuit) {
  const auto join = [](const char* group, const char* local) {
    return RdmaMulticastGroup::Join(OpenSoftRoce(0), {group, local});
  };
  EXPECT_TRUE(Refused(join("192.0.2.2", ""), "must be in 224.0.0.0/4"));
  EXPECT_TRUE(Refused(join("239.1.2.3:80", ""), "an IP address with no port"));
  EXPECT_TRUE(Refused(join("239.1.2.3", "192.0.2.2"), "which is not rxe0's"));
  EXPECT_TRUE(Refused(join("ff05::1234", ""), "no IP address of the group's family"));
  EXPECT_OK(join("239.1.2.3", "192.0.2.1"));
}

class AtomicsTest : public ::testing::Test {
 protected:
  // Runs `body` on `count` threads, each with a connection of its own to the word.
  template <class Body>
  void Contend(int count, Body body) {
    const auto region = owner_.RegisterRdmaMemoryRegion(&word_, 8).value();
    const auto remote = RdmaRemoteRegion::Parse(region.Descriptor()).value();
    std::list<Side> sides;
    std::vector<std::jthread> threads;
    for (int i = 0; i < count; ++i) {
      Side& own = sides.emplace_back(OpenSoftRoce(0), 64);
      Connect(own, sides.emplace_back(owner_, 64));
    }
    auto side = sides.begin();
    for (int i = 0; i < count; ++i, std::advance(side, 2)) {
      threads.emplace_back([&, side, i] {
        RdmaAtomics atomics = RdmaAtomics::Create(side->context, side->end).value();
        body(atomics, remote.At(0), i);
      });
    }
  }

  RdmaDeviceContext owner_ = OpenSoftRoce(1);
  uint64_t word_ = 0;
};

TEST_F(AtomicsTest, AgreeWithBitByBitArithmetic) {
  Contend(1, [](RdmaAtomics& atomics, RdmaAtomics::Word word, int) {
    std::mt19937_64 random(1);
    uint64_t model = 0;
    for (int round = 0; round < 100; ++round) {
      const uint64_t operand = random();
      const uint64_t tops = random() & (operand >> 7 | operand << 57);
      ASSERT_EQ(atomics.MultiFieldFetchAdd(word, operand, tops).value(), model);
      for (uint64_t bit = 0, carry = 0; bit < 64; ++bit) {
        const uint64_t sum = (model >> bit & 1) + (operand >> bit & 1) + carry;
        model = (model & ~(uint64_t{1} << bit)) | (sum & 1) << bit;
        carry = (tops >> bit & 1) == 0 ? sum / 2 : 0;
      }
      const uint64_t compared = random() | 1;
      const uint64_t swapped = random();
      const uint64_t expected = (model ^ (random() & ~compared)) ^ (round % 2);
      ASSERT_EQ(atomics.MaskedCompareSwap(word, expected, compared, operand, swapped).value(),
                model);
      if (round % 2 == 0) model ^= (model ^ operand) & swapped;
    }
    EXPECT_EQ(atomics.FetchAdd(word, 0).value(), model);
  });
}

// From the top: a counter for each thread's compare-swaps, a sum of 8 bits that wraps, and one
// of 24.
TEST_F(AtomicsTest, LoseNoUpdateUnderContention) {
  std::vector<uint64_t> tickets[4];
  std::barrier together(4);
  Contend(4, [&](RdmaAtomics& atomics, RdmaAtomics::Word word, int thread) {
    const int shift = 32 + 8 * thread;
    const uint64_t own = uint64_t{0xff} << shift;
    for (uint64_t i = 0; i < 100; ++i) {
      if (i % 10 == 0) together.arrive_and_wait();
      tickets[thread].push_back(atomics.MultiFieldFetchAdd(word, 0x03000001, 0x80800000).value() &
                                0xffffff);
      EXPECT_EQ(
          atomics.MaskedCompareSwap(word, i << shift, own, (i + 1) << shift, own).value() & own,
          i << shift);
    }
  });
  EXPECT_EQ(word_, 0x64646464'00000000 | uint64_t{1200 % 256} << 24 | 400);
  std::set<uint64_t> all;
  for (const auto& taken : tickets) all.insert(taken.begin(), taken.end());
  EXPECT_EQ(all.size(), 400);
}

// A node of a tree: it waits for two children, reduces, and passes the result up.
TEST(TaskListTest, WaitsReducesAndEnablesOtherQueues) {
  const RdmaDeviceContext context = OpenSoftRoce(0);
  const RdmaEndpointOptions shared{.completion_queue = context.CreateCompletionQueue().value()};
  Side inputs[] = {{context, 16, shared}, {context, 16, shared}};
  Side children[] = {{OpenSoftRoce(1), 16}, {OpenSoftRoce(1), 16}};
  Side output(context, 16);
  Side parent(OpenSoftRoce(1), 16);
  for (int i : {0, 1}) Connect(inputs[i], children[i]);
  Connect(output, parent);
  std::vector<RdmaTask> tasks;
  for (const Side& input : inputs)
    tasks.emplace_back(RdmaPostTask{input.end, {input.Request(kReceive, 0, 0, 16)}});
  tasks.emplace_back(RdmaWaitTask{*shared.completion_queue, 2});
  tasks.emplace_back(RdmaReduceTask{output.memory.data(),
                                    {inputs[0].memory.data(), inputs[1].memory.data()},
                                    4,
                                    DType::kFloat32});
  tasks.emplace_back(RdmaPostTask{output.end, {output.Request(kSend, 0, 0, 16)}});
  tasks.emplace_back(RdmaWaitTask{output.end.completion_queue()});
  ASSERT_OK_AND_ASSIGN(const RdmaTaskList list, RdmaTaskList::Start(tasks));

  ASSERT_OK(parent.end.Post(parent.Request(kReceive, 0, 0, 16)));
  const float values[2][4] = {{1, 2, 3, 4}, {10, 20, 30, -4}};
  for (int i : {0, 1}) {
    EXPECT_TRUE(parent.Idle() && !list.Wait(absl::ZeroDuration()).value());
    ASSERT_OK(children[i].end.Execute({.op = kSend, .bytes = 16, .inline_data = values[i]}));
  }
  EXPECT_TRUE(list.Wait(kPatience).value());
  ASSERT_OK(parent.Next().status);
  const auto* sums = reinterpret_cast<const float*>(parent.memory.data());
  EXPECT_THAT(std::vector(sums, sums + 4), ElementsAre(11, 22, 33, 0));
}

TEST(TaskListTest, EndsOnAFailureATimeoutOrItsDestruction) {
  auto [a, b] = ConnectedPair(64);
  const std::vector<RdmaTask> tasks = {RdmaWaitTask{a.end.completion_queue()},
                                       RdmaPostTask{b.end, {{.op = kWrite}}}};
  EXPECT_TRUE(Fails(RdmaTaskList::Start(tasks, absl::Milliseconds(50))->Wait(kPatience),
                    kDeadlineExceeded, "task 0: after 0 of 1"));
  EXPECT_FALSE(RdmaTaskList::Start(tasks, absl::Hours(1))->Wait(absl::Milliseconds(20)).value());
  ASSERT_OK(a.end.Post({.op = kReceive}));
  a.end.Abort();
  EXPECT_TRUE(Fails(RdmaTaskList::Start(tasks)->Wait(kPatience), kAborted, "task 0: the receive"));
  EXPECT_TRUE(b.Idle());
  EXPECT_TRUE(Refused(RdmaTaskList::Start({RdmaReduceTask{.dtype = DType::kUInt8}}),
                      "task 0: uint8 cannot be reduced"));
}

}  // namespace
}  // namespace mori::testing
