#include "mori/verbs/internal/address_map.h"

#include <random>

#include "mori/verbs/internal/fifo.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using verbs::AddressMap;
using verbs::KeyedRange;
using Byte = std::pair<uint64_t, uint32_t>;  // a byte's address and key

struct RandomLayout {
  explicit RandomLayout(std::mt19937& random) : repeats(random() % 5) {
    for (uint32_t b = 0; b < 3; ++b) {
      KeyedRange& block =
          blocks.emplace_back((uint64_t{b} << 40) + random() % 10000, 20000, 4096 << b);
      for (uint32_t chunk = 0; chunk < block.chunks(); ++chunk)
        block.keys.push_back(100 * b + chunk);
    }
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random()) % limit; };
    for (int64_t i = below(4); i >= 0; --i)
      runs.push_back({below(3), below(3000), below(3) == 0 ? 0 : below(5000), below(4000)});
  }

  std::vector<Byte> Bytes() const {
    std::vector<Byte> bytes;
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      for (const verbs::Run& run : runs) {
        const KeyedRange& block = blocks[run.block];
        for (int64_t i = 0; i < run.bytes; ++i) {
          const uint64_t address = block.address + run.offset + repeat * run.stride + i;
          bytes.emplace_back(
              address, block.keys[(address - block.address / 4096 * 4096) / block.chunk_bytes]);
        }
      }
    }
    return bytes;
  }

  int64_t repeats;
  std::vector<KeyedRange> blocks;
  std::vector<verbs::Run> runs;
};

TEST(AddressMapTest, EveryByteIsWhereItsLayoutSaysAlsoOnThePeer) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const RandomLayout layout(random);
    ASSERT_OK_AND_ASSIGN(auto map,
                         AddressMap::Make(layout.blocks, layout.runs, layout.repeats, {}, nullptr));
    ASSERT_OK_AND_ASSIGN(map, AddressMap::Parse(map->Serialize()));
    std::vector<Byte> found;
    while (std::ssize(found) < map->size()) {
      const verbs::MappedRange piece = map->At(std::ssize(found));
      for (int64_t i = 0, end = 1 + random() % piece.bytes; i < (round % 2 ? end : piece.bytes);
           ++i)
        found.emplace_back(piece.address + i, piece.key);
    }
    ASSERT_TRUE(found == layout.Bytes()) << round;
  }
}

TEST(AddressMapTest, ADamagedDescriptorIsRefusedOrStaysWithinItself) {
  std::mt19937 random(2);
  const int64_t odd[] = {-1, 0, 1, 4096, int64_t{1} << 32, int64_t{1} << 60, INT64_MAX, INT64_MIN};
  for (int round = 0; round < 3000; ++round) {
    const RandomLayout layout(random);
    std::string bytes = AddressMap::Make(layout.blocks, layout.runs, layout.repeats, {}, nullptr)
                            .value()
                            ->Serialize();
    ASSERT_TRUE(Refused(AddressMap::Parse(bytes.substr(0, random() % bytes.size())), "descriptor"));
    std::memcpy(&bytes[bytes.size() - 8 * (1 + random() % (bytes.size() / 8))], &odd[random() % 8],
                8);
    if (const auto map = AddressMap::Parse(bytes); map.ok() && (*map)->size() > 0) {
      ASSERT_EQ((*map)->At((*map)->size() - 1).bytes, 1);
    }
  }
}

TEST(AddressMapTest, ARunStaysInItsBlock) {
  const auto make = [](verbs::Run run, int64_t repeats) {
    return AddressMap::Make({{0, 100, 4096, {1}}}, {run}, repeats, {}, nullptr);
  };
  EXPECT_OK(make({0, 10, 10, 40}, 3));
  EXPECT_TRUE(Refused(make({0, 11, 10, 40}, 3),
                      "run 0: for 3 repeats, stride is 40, but must be from 0 to 39"));
  EXPECT_TRUE(Refused(make({0, 91, 10}, 1), "bytes is 10, but must be from 0 to 9"));
  EXPECT_TRUE(Refused(make({0, 0, 100}, int64_t{1} << 59), "the layout has more than"));
}

TEST(FifoTest, KeepsItsOrderWhileItGrows) {
  std::mt19937 random(3);
  verbs::Fifo<int> fifo;
  for (int pushed = 0, popped = 0; pushed < 5000;) {
    if (fifo.empty() || random() % 5 < 3) {
      fifo.Push(pushed++);
    } else {
      ASSERT_EQ(fifo.Pop(), popped++);
    }
  }
}

}  // namespace
}  // namespace mori::testing
