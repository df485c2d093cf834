#include "mori/device/device_op_queue.h"

#include <cstring>
#include <random>

#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

class DeviceOpQueueTest : public RanksTest {};

TEST_P(DeviceOpQueueTest, RandomOpsTakeEffectInOrder) {
  constexpr size_t kBytes = 600'000;
  Run({1}, [](Rank& rank) {
    std::mt19937_64 random(5);
    ASSERT_OK_AND_ASSIGN(const Memory pinned, rank.device().AllocateStaging());
    for (size_t i = 0; i < kBytes; ++i) pinned.get()[i] = static_cast<char>(random());
    Bytes model(kBytes);
    char* const memory = rank.Upload(model);
    auto* const old = reinterpret_cast<uint64_t*>(pinned.get() + 4 * kBytes);
    // The last two queues take over the rings of the first two.
    for (int owner = 0; owner < 4; ++owner) {
      ASSERT_OK_AND_ASSIGN(DeviceOpQueue ops,
                           DeviceOpQueue::Create(rank.device(), /*lingers=*/owner % 2 == 0));
      for (int i = 0; i < 700; ++i) {
        const uint64_t value = random();
        const int word_bytes = value % 2 == 0 ? 4 : 8;
        const size_t word = random() % 16 * word_bytes;
        uint64_t before = 0;
        std::memcpy(&before, &model[word], word_bytes);
        const uint64_t sum = before + value;
        if (i % 3 == 0) {
          const size_t bytes = i % 300 == 0 ? kBytes - 200 : random() % 100;
          const size_t to = random() % 128;
          const char* const from = pinned.get() + random() % 128;
          ops.Copy(memory + to, from, static_cast<int64_t>(bytes));
          std::memcpy(&model[to], from, bytes);
        } else if (i % 3 == 1) {
          word_bytes == 8 && i % 2 == 0 ? ops.CopyWord(memory + word, value)
                                        : ops.Store(memory + word, word_bytes, value);
          std::memcpy(&model[word], &value, word_bytes);
        } else {
          ops.Atomic(AtomicOp::kAdd, memory + word, word_bytes, value, 0, old);
          std::memcpy(&model[word], &sum, word_bytes);
        }
        // The first owner fills its ring several times over.
        if (owner > 0 && i % 5 == 0) ops.Poll().IgnoreError();
        if (owner > 0 && i % 30 == 2) {
          ASSERT_OK(ops.Finish());
          ASSERT_EQ(*old, before);
        }
      }
      ops.Copy(pinned.get() + kBytes + 1, memory, kBytes);
      ASSERT_OK(ops.Finish());
      ASSERT_EQ(std::memcmp(pinned.get() + kBytes + 1, model.data(), kBytes), 0);
    }
    EXPECT_TRUE(rank.Read(memory, kBytes) == model);
  });
}

// In even rounds no two copies share a byte, so they take a wide launch.
TEST_P(DeviceOpQueueTest, RunsOfCopiesTakeEffectInOrderWithoutLingering) {
  constexpr size_t kPiece = 20'000;
  constexpr size_t kBytes = 40 * kPiece;
  Run({1}, [](Rank& rank) {
    std::mt19937_64 random(6);
    ASSERT_OK_AND_ASSIGN(const Memory pinned, rank.device().AllocateStaging());
    for (size_t i = 0; i < kBytes; ++i) pinned.get()[i] = static_cast<char>(random());
    char* const back = pinned.get() + kBytes;
    Bytes model(kBytes);
    char* const memory = rank.Upload(model);
    ASSERT_OK_AND_ASSIGN(DeviceOpQueue ops, DeviceOpQueue::Create(rank.device(), false));
    for (size_t round = 0; round < 8; ++round) {
      for (size_t piece = 0; piece < 12 + 4 * round; ++piece) {
        const size_t to = round % 2 == 0 ? piece * kPiece : random() % kPiece;
        const char* const from = pinned.get() + random() % (kBytes - kPiece);
        ops.Copy(memory + to, from, kPiece);
        std::memcpy(&model[to], from, kPiece);
      }
      // In every other even round, only the read behind the writes keeps them in order.
      if (round % 4 != 2) {
        ASSERT_OK(ops.Finish());
      }
      ops.Copy(back, memory, kBytes);
      ASSERT_OK(ops.Finish());
      ASSERT_EQ(std::memcmp(back, model.data(), kBytes), 0) << "round " << round;
    }
  });
}

TEST_P(DeviceOpQueueTest, OnlyAGpusOwnMemoryIsHeldByIt) {
  Run({1}, [](Rank& rank) {
    Device& device = rank.device();
    ASSERT_OK_AND_ASSIGN(const Memory pinned, device.AllocateHostPage());
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory symmetric, rank.comm().Allocate(8));
    const std::optional<int> own = OnGpu() ? std::optional(device.info().ordinal) : std::nullopt;
    EXPECT_EQ(device.GpuHolding(rank.Allocate(8)), own);
    EXPECT_EQ(device.GpuHolding(symmetric.data()), own);
    EXPECT_EQ(device.GpuHolding(pinned.get()), std::nullopt);
    EXPECT_EQ(device.GpuHolding(&own), std::nullopt);
  });
}

MORI_TEST_ON(DeviceOpQueueTest, ThreadPlatforms());

}  // namespace
}  // namespace mori::testing
