// The log through the C interface, and what communicators and collectives put in it.
#include <string>

#include "capi/tests/ranks.h"
#include "gmock/gmock.h"

namespace mori::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using Messages = std::vector<std::string>;

void KeepRankOnes(void* user, const mori_log_record* record) {
  if (record->rank != 1) return;
  EXPECT_EQ(record->struct_size, sizeof(*record));
  EXPECT_EQ(record->level, MORI_LOG_INFO);
  EXPECT_GT(record->time_ns, 0);
  EXPECT_THAT(record->line, EndsWith(std::string(" rank 1 cpu: ") + record->message));
  EXPECT_STREQ(record->device, "cpu");
  static_cast<Messages*>(user)->emplace_back(record->message);
}

void RunCollectives(mori_comm* comm, int /*rank*/) {
  OwnedCollectives collectives;
  ASSERT_MORI_OK(mori_collectives_create(comm, nullptr, collectives.out()));
  Floats data(8);
  for (int again = 0; again < 3; ++again) {
    for (const mori_algorithm algorithm : {MORI_ALGORITHM_RING, MORI_ALGORITHM_TWO_SHOT}) {
      ASSERT_MORI_OK(mori_all_reduce(collectives, In(data), Out(data), MORI_FLOAT32, MORI_SUM,
                                     algorithm, nullptr));
    }
    ASSERT_MORI_OK(mori_barrier(collectives, nullptr));
  }
}

Messages LogOfRankOne(mori_log_level level) {
  Messages messages;
  EXPECT_MORI_OK(mori_set_log_callback(KeepRankOnes, &messages, level));
  OnRanks(2, RunCollectives);
  EXPECT_MORI_OK(mori_set_log_callback(nullptr, nullptr, MORI_LOG_DEFAULT));
  std::erase_if(messages,
                [](const std::string& text) { return text.starts_with("rank 1 failed"); });
  return messages;
}

TEST(LogTest, InfoNamesTheCommunicatorAndEachAlgorithmOnce) {
  EXPECT_THAT(
      LogOfRankOne(MORI_LOG_INFO),
      ElementsAre(StartsWith("made a communicator of size 2 on 1 node"),
                  StartsWith("all_reduce (8 float32, sum, ring) goes in steps"),
                  StartsWith("all_reduce (8 float32, sum, two-shot) goes between all pairs"),
                  StartsWith("barrier goes between all pairs")));
  EXPECT_THAT(LogOfRankOne(MORI_LOG_WARNING), IsEmpty());
}

}  // namespace
}  // namespace mori::testing
