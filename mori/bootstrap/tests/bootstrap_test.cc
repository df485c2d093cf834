// Every kind of bootstrap behaves alike. EnvironmentBootstrap() is tested wherever ranks are
// processes.
#include "mori/bootstrap/bootstrap.h"

#include <barrier>
#include <cstring>
#include <thread>

#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using absl::StatusCode;
using Ends = std::vector<std::unique_ptr<Bootstrap>>;

constexpr absl::Duration kPatient = absl::Seconds(20);

Ends Threads(int size) { return ThreadBootstraps(size).value(); }

Ends Sockets(int size) {
  const std::string id = NewUniqueId().value();
  Ends ends(size);
  for (int rank = 0; rank < size; ++rank)
    ends[rank] = UniqueIdBootstrap(" " + id + "\r\n", rank, size).value();
  return ends;
}

Ends Callbacks(int size) {
  const auto barrier = std::make_shared<std::barrier<>>(size);
  const auto sources = std::make_shared<std::vector<const void*>>(size);
  Ends ends(size);
  for (int rank = 0; rank < size; ++rank) {
    ends[rank] = CallbackBootstrap(rank, size, [=](const void* mine, void* all, size_t bytes) {
                   (*sources)[rank] = mine;
                   barrier->arrive_and_wait();
                   for (int r = 0; r < size; ++r)
                     std::memcpy(static_cast<char*>(all) + r * bytes, (*sources)[r], bytes);
                   barrier->arrive_and_wait();
                   return absl::OkStatus();
                 }).value();
  }
  return ends;
}

void OnEach(Ends ends, const std::function<void(Bootstrap&)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(ends.size());
  for (auto& end : ends) threads.emplace_back([&body, own = std::move(end)] { body(*own); });
}

TEST(BootstrapTest, GathersBytesOfAnyLengthRoundAfterRound) {
  const auto part = [](int round, int rank) {
    return std::string((round * 977 + rank * 131) % 8193, static_cast<char>(rank));
  };
  for (const auto make : {Threads, Sockets, Callbacks}) {
    OnEach(make(5), [&](Bootstrap& bootstrap) {
      EXPECT_TRUE(Refused(bootstrap.AllGather(std::string(8193, 'x'), kPatient), "8192"));
      for (int round = 0; round < 50; ++round) {
        ASSERT_OK_AND_ASSIGN(const auto all,
                             bootstrap.AllGather(part(round, bootstrap.rank()), kPatient));
        ASSERT_EQ(all.size(), 5);
        for (int rank = 0; rank < 5; ++rank) ASSERT_EQ(all[rank], part(round, rank));
      }
    });
  }
}

TEST(BootstrapTest, NamesTheRankThatNeverCame) {
  for (const auto make : {Threads, Sockets}) {
    Ends ends = make(3);
    const std::unique_ptr<Bootstrap> absent = std::move(ends.back());
    ends.pop_back();
    OnEach(std::move(ends), [](Bootstrap& bootstrap) {
      EXPECT_TRUE(Blames(bootstrap.Barrier(absl::Seconds(1)), StatusCode::kDeadlineExceeded, 2));
    });
  }
}

TEST(BootstrapTest, NamesTheRankThatLeftWithoutWaitingForTheDeadline) {
  for (const auto make : {Threads, Sockets}) {
    OnEach(make(3), [](Bootstrap& bootstrap) {
      ASSERT_OK(bootstrap.Barrier(kPatient));
      if (bootstrap.rank() == 1) return;
      EXPECT_TRUE(Blames(bootstrap.Barrier(kPatient), StatusCode::kUnavailable, 1));
    });
  }
}

TEST(BootstrapTest, RanksThatDisagreeAboutTheJobAreAllTold) {
  for (const auto& [rank, size, complaint] :
       {std::tuple(0, 2, "two ranks say they are rank 0"),
        std::tuple(1, 3, "disagree about the number of ranks")}) {
    const std::string id = NewUniqueId().value();
    Ends ends;
    ends.push_back(UniqueIdBootstrap(id, 0, 2).value());
    ends.push_back(UniqueIdBootstrap(id, rank, size).value());
    OnEach(std::move(ends), [&](Bootstrap& bootstrap) {
      EXPECT_TRUE(Refused(bootstrap.Barrier(kPatient), complaint));
    });
  }
}

TEST(BootstrapTest, ARankThatComesJustAfterAnErrorHearsItToo) {
  const std::string id = NewUniqueId().value();
  Ends ends(3);
  for (const int rank : {0, 1, 2})
    ends[rank] = UniqueIdBootstrap(id, rank, rank == 1 ? 2 : 3).value();
  OnEach(std::move(ends), [](Bootstrap& bootstrap) {
    if (bootstrap.rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    EXPECT_TRUE(Refused(bootstrap.Barrier(kPatient), "disagree about the number of ranks"));
  });
}

TEST(BootstrapTest, AWrongTokenIsRefusedAndTheMeetingGoesOn) {
  const std::string id = NewUniqueId().value();
  std::string wrong = id;
  wrong.back() ^= 1;
  EXPECT_TRUE(Fails(UniqueIdBootstrap(wrong, 0, 2).value()->Barrier(kPatient),
                    StatusCode::kPermissionDenied, "token is wrong"));
  Ends ends(2);
  for (const int rank : {0, 1}) ends[rank] = UniqueIdBootstrap(id, rank, 2).value();
  OnEach(std::move(ends), [](Bootstrap& bootstrap) { EXPECT_OK(bootstrap.Barrier(kPatient)); });
}

TEST(BootstrapTest, BadIdsRanksAndCallbacksAreRefused) {
  const std::string id = NewUniqueId().value();
  for (size_t size = 0; size < id.size(); ++size)
    EXPECT_TRUE(Refused(UniqueIdBootstrap(id.substr(0, size), 0, 2), "unique id"));
  EXPECT_TRUE(Refused(UniqueIdBootstrap("mori/2" + id.substr(6), 0, 2), "version '2'"));
  EXPECT_TRUE(Refused(UniqueIdBootstrap(id, 2, 2), "the rank is 2"));
  EXPECT_TRUE(Refused(ThreadBootstraps(0), "from 1 to 1024"));
  EXPECT_TRUE(Refused(CallbackBootstrap(0, 2, nullptr), "is null"));
  const auto idle = [](const void*, void*, size_t) { return absl::OkStatus(); };
  EXPECT_TRUE(
      Refused(CallbackBootstrap(0, 2, idle).value()->Barrier(kPatient), "did not put rank 0"));
}

}  // namespace
}  // namespace mori::testing
