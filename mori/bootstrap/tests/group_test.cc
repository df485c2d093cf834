// Groups that share a process's control plane, and groups whose messages are relayed.
#include "mori/bootstrap/group.h"

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <latch>
#include <set>

#include "mori/bootstrap/split.h"
#include "mori/bootstrap/tests/jobs.h"

namespace mori::testing {
namespace {

using absl::StatusCode;

class FakeDevice final : public Group::Observer {
 public:
  std::optional<int> Poll() override {
    ++polls;
    return awaited;
  }
  void OnFailure(const RankError& /*error*/) override { on_failure(); }
  void OnLeft(int /*rank*/, bool ended) override { ++(ended ? ends : closings); }
  void OnDrained(int /*rank*/) override {}

  std::optional<int> awaited;
  std::function<void()> on_failure = [] {};
  std::atomic<int> polls = 0;
  std::atomic<int> ends = 0;
  std::atomic<int> closings = 0;
};

int64_t CountOf(const char* what) {
  return std::distance(std::filesystem::directory_iterator(absl::StrCat("/proc/self/", what)), {});
}

// Each rank sends `text`, and waits for that of `others` ranks. It ignores other texts.
void HearFrom(Group& group, size_t others, const std::string& text,
              std::map<std::string, std::set<int>>& heard) {
  group.SendRegroupMessage(text);
  EXPECT_TRUE(Eventually([&] {
    for (const Group::RegroupMessage& message : group.AwaitRegroupMessages(Group::kTick))
      heard[message.bytes].insert(message.from);
    return heard[text].size() == others;
  }));
}

TEST(GroupTest, TheFiftiethGroupOfTheSameProcessesCostsNoThreadOrDescriptor) {
  InProcesses(12, [](Bootstrap& bootstrap) {
    const int node = bootstrap.rank() / 2;
    const int64_t descriptors_before = CountOf("fd");
    std::vector<std::unique_ptr<Group>> groups;
    groups.push_back(Join(bootstrap, node));
    ASSERT_TRUE(groups[0]->overlay().relays());
    const int64_t threads = CountOf("task");
    const int64_t descriptors = CountOf("fd");
    EXPECT_GT(descriptors, descriptors_before);
    for (int i = 1; i < 50; ++i) {
      const auto add = [&](Bootstrap& own) {
        groups.push_back(Join(own, node));
        return absl::OkStatus();
      };
      const int key = bootstrap.rank() * i % 13;
      ASSERT_OK(i % 2 == 0 ? add(bootstrap) : SplitGroup(*groups[0], 0, key, add));
    }
    EXPECT_EQ(CountOf("task"), threads);
    EXPECT_EQ(CountOf("fd"), descriptors);
    std::set<std::string> secrets;
    for (const std::unique_ptr<Group>& group : groups) {
      EXPECT_OK(group->AllGather("comparing", {{"the secret", group->secret()}}));
      secrets.insert(group->secret());
    }
    EXPECT_EQ(secrets.size(), 50);

    // The connections outlive the group that made them, and another group's failure.
    ASSERT_OK(bootstrap.Barrier(kPatient));
    groups[0].reset();
    if (bootstrap.rank() == 3) groups[1]->Fail({StatusCode::kAborted, 3, "rank 3 gave up"});
    EXPECT_TRUE(Blames(groups[1]->AllGather("failing"), StatusCode::kAborted, 3));
    EXPECT_OK(groups[2]->AllGather("going on"));
    groups.clear();
    EXPECT_TRUE(Eventually([&] { return CountOf("task") == threads - 1; }));
    EXPECT_OK(bootstrap.Barrier(kPatient));
  });
}

TEST(GroupTest, AnObserverThatIsSlowToStopHoldsUpNoOtherGroup) {
  InProcesses(2, [](Bootstrap& bootstrap) {
    FakeDevice slow;
    FakeDevice other;
    std::latch entered(1);
    std::latch released(1);
    const std::unique_ptr<Group> failing = Join(bootstrap, 0);
    const std::unique_ptr<Group> healthy = Join(bootstrap, 0);
    slow.on_failure = [&] {
      entered.count_down();
      released.wait();
    };
    if (bootstrap.rank() == 1) failing->Observe(&slow);
    healthy->Observe(&other);
    ASSERT_OK(bootstrap.Barrier(kPatient));
    bootstrap.rank() == 0 ? failing->Fail({StatusCode::kAborted, 0, "rank 0 gave up"})
                          : entered.wait();
    EXPECT_OK(healthy->AllGather("going on"));
    EXPECT_TRUE(Eventually([&, before = other.polls.load()] { return other.polls > before + 2; }));
    // No caller sees the error before the device has stopped.
    EXPECT_EQ(failing->failed(), bootstrap.rank() == 0);
    released.count_down();
    EXPECT_TRUE(Blames(failing->AllGather("failing"), StatusCode::kAborted, 0));
  });
}

TEST(GroupTest, AllButOneOfARanksNeighboursCanBeStopped) {
  InProcesses(16, [](Bootstrap& bootstrap) {
    const std::vector<pid_t> processes = ProcessesOf(bootstrap);
    const std::unique_ptr<Group> group = Join(bootstrap, bootstrap.rank());
    std::vector<int> stopped;
    for (int rank = 1; rank < 16; ++rank) {
      if (group->overlay().AreNeighbours(0, rank)) stopped.push_back(rank);
    }
    ASSERT_EQ(stopped.size(), 7);
    stopped.pop_back();
    if (std::ranges::count(stopped, group->rank()) > 0) {
      raise(SIGSTOP);
    } else {
      // Rank 0 wakes them only after this rank's first message.
      for (const int rank : stopped)
        ASSERT_TRUE(Eventually([&] { return IsStopped(processes[rank]); }));
      std::map<std::string, std::set<int>> heard;
      HearFrom(*group, 9, "first", heard);
      HearFrom(*group, 9, "second", heard);
    }
    if (group->rank() == 0) {
      for (const int rank : stopped) kill(processes[rank], SIGCONT);
    }
    EXPECT_OK(group->AllGather("going on"));
  });
}

// Each rank waits for the next, and rank 0 times out.
void ExpectBlameAlongAChain(std::optional<int> stopped) {
  InProcesses(12, [stopped](Bootstrap& bootstrap) {
    const std::vector<pid_t> processes = ProcessesOf(bootstrap);
    FakeDevice device;
    const std::unique_ptr<Group> group = Join(bootstrap, bootstrap.rank());
    if (group->rank() < 11) device.awaited = group->rank() + 1;
    group->Observe(&device);
    ASSERT_TRUE(Eventually([&] { return device.polls > 8; }));
    ASSERT_OK(bootstrap.Barrier(kPatient));
    if (group->rank() == stopped) raise(SIGSTOP);
    if (group->rank() == 0) {
      ASSERT_TRUE(Eventually([&] { return !stopped || IsStopped(processes[*stopped]); }));
      absl::SleepFor(absl::Seconds(1));
      group->FailLate(1, "was waiting");
      if (stopped) kill(processes[*stopped], SIGCONT);
    }
    ASSERT_TRUE(Eventually([&] { return group->failed(); }));
    EXPECT_TRUE(Blames(group->status(), StatusCode::kDeadlineExceeded, stopped.value_or(11)));
  });
}

TEST(GroupTest, RelayedNoticesLeadToTheEndOfTheChain) { ExpectBlameAlongAChain(std::nullopt); }
TEST(GroupTest, TheChainEndsAtARankThatWasStoppedWhileItWaited) { ExpectBlameAlongAChain(6); }

TEST(GroupTest, RanksThatLeaveRightAfterARoundFailNoOther) {
  InProcesses(24, [](Bootstrap& bootstrap) {
    FakeDevice device;
    const std::unique_ptr<Group> group = Join(bootstrap, bootstrap.rank() / 2);
    group->Observe(&device);
    ASSERT_OK(bootstrap.Barrier(kPatient));
    EXPECT_OK(group->AllGather("in the last round"));
    if (group->rank() % 2 == 1) EndRankProcess();
    if (group->rank() != 0) return;
    EXPECT_TRUE(Eventually([&] { return device.ends + device.closings == 23; }));
    EXPECT_GE(device.ends, 12);
    EXPECT_OK(group->status());
  });
}

TEST(GroupTest, SurvivorsFindEachOtherWhenAllOfTheirNeighboursHaveDied) {
  InProcesses(32, [](Bootstrap& bootstrap) {
    const std::unique_ptr<Group> group = Join(bootstrap, bootstrap.rank());
    std::vector<int> survivors;
    for (int rank = 0, place = 0; place < 32; ++place, rank = group->overlay().Next(rank)) {
      if (place % 11 == 1) survivors.push_back(rank);
    }
    std::ranges::sort(survivors);
    for (int i = 0; i < 3; ++i)
      ASSERT_FALSE(group->overlay().AreNeighbours(survivors[i], survivors[(i + 1) % 3]));
    ASSERT_OK(bootstrap.Barrier(kPatient));
    if (std::ranges::count(survivors, group->rank()) == 0) EndRankProcess();
    EXPECT_TRUE(Fails(group->AllGather("missing them"), StatusCode::kUnavailable, "ended without"));
    Regrouping regrouping(*group);
    NextGroup next(group->rank(), kPatient);
    ASSERT_OK(regrouping.Run(next));
    EXPECT_EQ(regrouping.survivors(), survivors);
    EXPECT_OK(next.group().AllGather("going on"));
  });
}

// Stops this process after a number of rounds.
class StoppingBootstrap final : public Bootstrap {
 public:
  StoppingBootstrap(Bootstrap& inner, int rounds)
      : Bootstrap(inner.rank(), inner.size(), inner.secret()), inner_(inner), rounds_(rounds) {}

 private:
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                  absl::Duration timeout) override {
    absl::StatusOr<std::vector<std::string>> all = inner_.AllGather(bytes, timeout);
    if (--rounds_ == 0) raise(SIGSTOP);
    return all;
  }

  Bootstrap& inner_;
  int rounds_;
};

// The other ranks must not wait out one timeout for its channels, and then one for its next round.
TEST(GroupTest, ARankThatStopsWhileChannelsOpenIsNamedAfterOneTimeout) {
  InProcesses(3, [](Bootstrap& bootstrap) {
    constexpr absl::Duration kTimeout = absl::Seconds(2);
    const std::vector<pid_t> processes = ProcessesOf(bootstrap);
    const std::unique_ptr<Group> whole = Join(bootstrap, bootstrap.rank());
    ASSERT_OK(whole->AllGather("starting"));
    whole->SetTimeout(kTimeout);
    const Deadline overdue(1.9 * kTimeout);
    const absl::Status status = SplitGroup(*whole, 0, 0, [&](Bootstrap& part) {
      StoppingBootstrap stopping(part, part.rank() == 0 ? 2 : -1);
      return Group::Connect(stopping, kTimeout, {}, {absl::StrCat(part.rank())}).status();
    });
    if (bootstrap.rank() == 0) return;
    EXPECT_FALSE(overdue.passed());
    EXPECT_TRUE(Blames(status, StatusCode::kDeadlineExceeded, 0));
    if (bootstrap.rank() == 1) kill(processes[0], SIGCONT);
  });
}

}  // namespace
}  // namespace mori::testing
