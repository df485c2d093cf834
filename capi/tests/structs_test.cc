// Structs from programs that were compiled with an older or a newer mori.h.
#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>

#include "capi/tests/ranks.h"

namespace mori::testing {
namespace {

using Words = std::vector<uint64_t>;

// `value` cut or filled with zeros to `bytes`, with no room after it for ASan to overlook.
template <class Struct>
Words Resized(const Struct& value, size_t bytes) {
  Words words(bytes / 8);
  std::memcpy(words.data(), &value, std::min(bytes, sizeof(value)));
  words[0] = bytes;
  return words;
}

// Tries `call` with structs of every length from `shortest` bytes, which cover all the fields that
// it needs.
template <class Struct>
void ExpectReads(const Struct& good, size_t shortest,
                 const std::function<mori_status(const Struct*)>& call) {
  const auto with = [&](const Words& words) {
    return call(reinterpret_cast<const Struct*>(words.data()));
  };
  for (size_t bytes = shortest; bytes <= sizeof(good) + 16; bytes += 8)
    EXPECT_MORI_OK(with(Resized(good, bytes))) << ", with " << bytes << " bytes";
  Words longer = Resized(good, sizeof(good) + 16);
  longer.back() = uint64_t{1} << 56;
  EXPECT_EQ(with(longer), MORI_ERROR_INVALID_ARGUMENT);
  EXPECT_NE(std::strstr(mori_error_message(), std::to_string(sizeof(good) + 15).c_str()), nullptr);
  for (const uint64_t size : Words{0, 4, sizeof(good) - 1, 1 << 20, UINT64_MAX - 7}) {
    longer[0] = size;
    EXPECT_EQ(with(longer), MORI_ERROR_INVALID_ARGUMENT) << size;
    EXPECT_NE(std::strstr(mori_error_message(), "struct_size"), nullptr);
  }
}

// A struct of each length gets its part of the same answer, then zeros, and nothing past its end.
template <class Struct>
void ExpectWrites(const std::function<mori_status(Struct*)>& call) {
  constexpr uint64_t kUntouched = 0xa5a5a5a5a5a5a5a5;
  Struct whole{.struct_size = sizeof(whole)};
  ASSERT_MORI_OK(call(&whole));
  for (size_t bytes = 0; bytes <= sizeof(whole) + 16; bytes += 4) {
    Words got(sizeof(whole) / 8 + 3, kUntouched);
    got[0] = bytes;
    Words wanted = got;
    const bool valid = bytes != 0 && bytes % 8 == 0;
    if (valid) std::ranges::copy(Resized(whole, bytes), wanted.begin());
    EXPECT_EQ(call(reinterpret_cast<Struct*>(got.data())),
              valid ? MORI_OK : MORI_ERROR_INVALID_ARGUMENT);
    EXPECT_EQ(got, wanted);
  }
}

constexpr mori_moe_options kPlan{.struct_size = sizeof(kPlan),
                                 .num_experts = 2,
                                 .top_k = 1,
                                 .max_tokens = 1,
                                 .hidden = 2,
                                 .dtype = MORI_FLOAT32};

TEST(StructsTest, OptionsOfAnyLengthAreRead) {
  OnRanks(1, [](mori_comm* comm, int) {
    ExpectReads<mori_comm_options>({.device = Cpu()}, 8, [](const auto* options) {
      return mori_comm_from_env(options, OwnedComm().out());
    });
    ExpectReads<mori_collectives_options>({.blocks = 1}, 8, [&](const auto* options) {
      return mori_collectives_create(comm, options, OwnedCollectives().out());
    });
    ExpectReads<mori_moe_options>(
        kPlan, offsetof(mori_moe_options, scale_bytes),
        [&](const auto* options) { return mori_moe_create(comm, options, OwnedMoe().out()); });
  });
}

TEST(StructsTest, FieldsPastTheSizeGetTheirDefaults) {
  OnRanks(1, [](mori_comm* comm, int) {
    mori_moe_options options = kPlan;
    options.struct_size = offsetof(mori_moe_options, layout);
    options.slots = 2;
    options.layout = MORI_MOE_LAYOUT_EXPERT;
    options.flags = UINT64_MAX;
    OwnedMoe moe;
    ASSERT_MORI_OK(mori_moe_create(comm, &options, moe.out()));
    options.struct_size = sizeof(options);
    ASSERT_MORI_OK(mori_moe_get_options(moe, &options));
    EXPECT_EQ(options.slots, 2);
    EXPECT_EQ(options.layout, MORI_MOE_LAYOUT_TOKEN);
    EXPECT_EQ(options.flags, 0U);
    options.struct_size = offsetof(mori_moe_options, dtype);  // which has no default
    EXPECT_EQ(mori_moe_create(comm, &options, OwnedMoe().out()), MORI_ERROR_INVALID_ARGUMENT);
  });
}

TEST(StructsTest, ArgumentsOfAnyLengthAreRead) {
  OnRanks(1, [](mori_comm* comm, int) {
    OwnedMoe moe;
    ASSERT_MORI_OK(mori_moe_create(comm, &kPlan, moe.out()));
    const Floats token = {3, 4};
    const Ints id = {1};
    Floats out(2);
    Words route(16);
    const auto arrives = [&](mori_status status) {
      EXPECT_EQ(out, status == MORI_OK ? token : Floats(2));
      std::ranges::fill(out, 0);
      return status;
    };
    const mori_dispatch_args in{.struct_size = sizeof(in),
                                .tokens = In(token),
                                .id_dtype = MORI_INT32,
                                .expert_ids = In(id),
                                .route = Out(route)};
    const mori_moe_received kept{.struct_size = sizeof(kept), .capacity = 1, .tokens = Out(out)};
    ExpectReads<mori_dispatch_args>(in, offsetof(mori_dispatch_args, scales), [&](auto* args) {
      return arrives(mori_moe_dispatch(moe, 0, args, &kept, nullptr));
    });
    ExpectReads<mori_moe_received>(kept, offsetof(mori_moe_received, scales), [&](auto* to) {
      return arrives(mori_moe_dispatch(moe, 0, &in, to, nullptr));
    });
    ExpectReads<mori_combine_args>(
        {.expert_output = In(token), .route = In(route), .out = Out(out)},
        offsetof(mori_combine_args, hidden),
        [&](auto* args) { return arrives(mori_moe_combine(moe, 0, args, nullptr)); });
  });
}

TEST(StructsTest, ResultsOfAnyLengthAreWritten) {
  OnRanks(1, [](mori_comm* comm, int) {
    OwnedCollectives collectives;
    OwnedMoe moe;
    ASSERT_MORI_OK(mori_collectives_create(comm, nullptr, collectives.out()));
    ASSERT_MORI_OK(mori_moe_create(comm, &kPlan, moe.out()));
    ExpectWrites<mori_job_info>(mori_get_job_info);
    ExpectWrites<mori_device_info>([](auto* to) { return mori_device_get_info(Cpu(), to); });
    ExpectWrites<mori_collectives_options>(
        [&](auto* to) { return mori_collectives_get_options(collectives, to); });
    ExpectWrites<mori_moe_options>([&](auto* to) { return mori_moe_get_options(moe, to); });
    ExpectWrites<mori_moe_received>([&](auto* to) { return mori_moe_get_received(moe, 0, to); });
  });
}

}  // namespace
}  // namespace mori::testing
