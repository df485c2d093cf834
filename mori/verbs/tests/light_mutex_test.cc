// The mutex of the posting path lets one thread in at a time, also when threads sleep on it.
#include "mori/verbs/internal/light_mutex.h"

#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace mori::verbs {
namespace {

TEST(LightMutexTest, NoUpdateIsLost) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 20'000;
  LightMutex mutex;
  int count = 0;
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < kRounds; ++round) {
        const LightLock lock(mutex);
        const int before = count;
        if (round % 1000 == 0) std::this_thread::sleep_for(std::chrono::microseconds(500));
        count = before + 1;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(count, kThreads * kRounds);
}

}  // namespace
}  // namespace mori::verbs
