// Dispatch and combine through the C interface: every option and array reaches the plan.
#include <cstring>

#include "capi/tests/ranks.h"

namespace mori::testing {
namespace {

// Two ranks with two tokens each, of one value. Rank 0 has the experts 0 and 1.
//
//   rank  token  experts  weights
//   0     1      0, 2     2, 3
//   0     2      3, none  4, 5
//   1     11     1, 0     2, 3
//   1     12     2, 1     4, 5
struct Layer {
  Layer(mori_comm* comm, int own_rank, mori_moe_options options) : rank(own_rank) {
    options.struct_size = sizeof(options);
    options.num_experts = 4;
    options.top_k = options.max_tokens = 2;
    if (options.hidden == 0) options.hidden = 1;
    if (options.dtype == 0) options.dtype = MORI_FLOAT32;
    slot = options.slots == 0 ? 0 : options.slots - 1;
    EXPECT_MORI_OK(mori_moe_create(comm, &options, moe.out()));
    EXPECT_MORI_OK(mori_moe_route_bytes(moe, 2, &in.route.bytes));
    EXPECT_MORI_OK(mori_allocate(Cpu(), in.route.bytes, &in.route.data));
    EXPECT_MORI_OK(mori_moe_get_received(moe, slot, &got));
    back.route = In(in.route);
  }
  ~Layer() { mori_free(Cpu(), in.route.data); }

  mori_status Dispatch() const { return mori_moe_dispatch(moe, slot, &in, nullptr, nullptr); }
  mori_status Combine(const Floats& rows) {
    back.expert_output = In(rows);
    return mori_moe_combine(moe, slot, &back, nullptr);
  }
  template <class T>
  std::vector<T> Rows(mori_buffer array, int64_t each = 1) const {
    return First<T>(each * *static_cast<int32_t*>(got.count.data), array);
  }
  template <class T>
  T Pick(const T& first, const T& second) const {
    return rank == 0 ? first : second;
  }

  int rank;
  int slot = 0;
  OwnedMoe moe;
  const Floats tokens = Pick<Floats>({1, 2}, {11, 12});
  const Ints ids = Pick<Ints>({0, 2, 3, -1}, {1, 0, 2, 1});
  const Floats weights = {2, 3, 4, 5};
  Floats out = Floats(2);
  mori_dispatch_args in{.struct_size = sizeof(in),
                        .tokens = In(tokens),
                        .id_dtype = MORI_INT32,
                        .expert_ids = In(ids),
                        .weights = In(weights)};
  mori_moe_received got{.struct_size = sizeof(got)};
  mori_combine_args back{.struct_size = sizeof(back), .out = Out(out)};
};

void WithLayer(const mori_moe_options& options, const std::function<void(Layer&)>& body) {
  OnRanks(2, [&](mori_comm* comm, int rank) {
    Layer layer(comm, rank, options);
    body(layer);
  });
}

TEST(MoeTest, TokenLayout) {
  WithLayer({.scale_bytes = 4}, [](Layer& on) {
    const std::vector<int64_t> wide(on.ids.begin(), on.ids.end());
    const Ints scales = on.Pick<Ints>({5, 6}, {7, 8});
    on.in.id_dtype = MORI_INT64;
    on.in.expert_ids = In(wide);
    on.in.scales = In(scales);
    on.in.scale_bytes = 4;
    ASSERT_MORI_OK(on.Dispatch());
    const Floats rows = on.Rows<float>(on.got.tokens);
    EXPECT_EQ(rows, on.Pick<Floats>({1, 11, 12}, {1, 2, 12}));
    EXPECT_EQ(on.Rows<int32_t>(on.got.scales), on.Pick<Ints>({5, 7, 8}, {5, 6, 8}));
    EXPECT_EQ(on.Rows<int32_t>(on.got.expert_ids, 2),
              on.Pick<Ints>({0, 2, 1, 0, 2, 1}, {0, 2, 3, -1, 2, 1}));
    EXPECT_EQ(on.Rows<int32_t>(on.got.source_ranks), on.Pick<Ints>({0, 1, 1}, {0, 0, 1}));
    EXPECT_EQ(on.Rows<int32_t>(on.got.source_indices), on.Pick<Ints>({0, 0, 1}, {0, 1, 1}));
    ASSERT_MORI_OK(on.Combine(rows));
    EXPECT_EQ(on.out, on.Pick<Floats>({2, 2}, {11, 24}));

    int32_t begin = 0;
    int32_t end = 0;
    ASSERT_MORI_OK(mori_moe_experts_of(on.moe, 1, &begin, &end));
    EXPECT_EQ((Ints{begin, end}), (Ints{2, 4}));
  });
}

TEST(MoeTest, ExpertLayoutForwardAndBackward) {
  WithLayer({.layout = MORI_MOE_LAYOUT_EXPERT}, [](Layer& on) {
    ASSERT_MORI_OK(on.Dispatch());
    const Floats rows = on.Rows<float>(on.got.tokens);
    const Floats weights = on.Rows<float>(on.got.weights);
    EXPECT_EQ(rows, on.Pick<Floats>({1, 11, 11, 12}, {1, 12, 2}));
    EXPECT_EQ(weights, on.Pick<Floats>({2, 3, 2, 5}, {3, 4, 4}));
    EXPECT_EQ(on.Rows<int32_t>(on.got.expert_ids), on.Pick<Ints>({0, 0, 1, 1}, {2, 2, 3}));
    EXPECT_EQ(First<int32_t>(2, on.got.expert_counts), on.Pick<Ints>({2, 2}, {2, 1}));
    EXPECT_EQ(First<int32_t>(3, on.got.expert_offsets), on.Pick<Ints>({0, 2, 4}, {0, 2, 3}));
    ASSERT_MORI_OK(on.Combine(rows));
    EXPECT_EQ(on.out, on.Pick<Floats>({5, 8}, {55, 108}));
    const Floats others = {1, 10, 100, 1000};
    on.back.weights = In(others);
    ASSERT_MORI_OK(on.Combine(rows));
    EXPECT_EQ(on.out, on.Pick<Floats>({11, 200}, {121, 13200}));

    const Floats gradients = {-on.tokens[0], -on.tokens[1]};
    on.in = {.struct_size = sizeof(on.in),
             .tokens = In(gradients),
             .route = on.in.route,
             .flags = MORI_DISPATCH_REPLAY};
    ASSERT_MORI_OK(on.Dispatch());
    Floats weight_gradients(4, -1);
    on.back.flags = MORI_COMBINE_UNWEIGHTED | MORI_COMBINE_WEIGHT_GRADIENTS;
    on.back.weights = {};
    on.back.weight_gradient_rows = In(weights);
    on.back.weight_gradients = Out(weight_gradients);
    ASSERT_MORI_OK(on.Combine(on.Rows<float>(on.got.tokens)));
    EXPECT_EQ(on.out, on.Pick<Floats>({-2, -2}, {-22, -24}));
    EXPECT_EQ(weight_gradients, on.Pick<Floats>({2, 3, 4, 0}, {2, 3, 4, 5}));
  });
}

TEST(MoeTest, SplitCallsInAGraphOnAnotherSlot) {
  for (const mori_moe_layout layout : {MORI_MOE_LAYOUT_TOKEN, MORI_MOE_LAYOUT_EXPERT}) {
    WithLayer({.slots = 2, .layout = layout, .flags = MORI_MOE_SPLIT}, [&](Layer& on) {
      // The experts' output is what arrives.
      mori_moe_received kept{.struct_size = sizeof(kept), .capacity = on.got.capacity};
      Floats rows(kept.capacity);
      kept.tokens = Out(rows);
      on.back.expert_output = In(rows);
      const auto enqueue = [&] {
        EXPECT_MORI_OK(mori_moe_dispatch_send(on.moe, 1, &on.in, nullptr));
        EXPECT_MORI_OK(mori_moe_dispatch_receive(on.moe, 1, &kept, nullptr));
        EXPECT_MORI_OK(mori_moe_combine_send(on.moe, 1, &on.back, nullptr));
        return mori_moe_combine_receive(on.moe, 1, nullptr);
      };
      OwnedGraph graph;
      ASSERT_MORI_OK(Capture(enqueue, graph.out()));
      ASSERT_MORI_OK(mori_graph_launch(graph, nullptr));
      EXPECT_EQ(on.out, layout == MORI_MOE_LAYOUT_TOKEN ? on.Pick<Floats>({2, 2}, {11, 24})
                                                        : on.Pick<Floats>({5, 8}, {55, 108}));
    });
  }
}

TEST(MoeTest, PlacementLoadAndPadding) {
  const mori_moe_options options{.layout = MORI_MOE_LAYOUT_EXPERT,
                                 .local_experts = 3,
                                 .alignment = 2,
                                 .flags = MORI_MOE_ZERO_PADDING};
  WithLayer(options, [](Layer& on) {
    ASSERT_MORI_OK(on.Dispatch());  // leaves rows where the padding will be
    int64_t bytes = 0;
    ASSERT_MORI_OK(mori_moe_placement_bytes(on.moe, &bytes));
    std::vector<int64_t> placement((bytes + 7) / 8);
    std::vector<int64_t> load(4, 100);
    const Ints experts = {3, 2, -1, 1, 0, 2};
    ASSERT_MORI_OK(mori_moe_write_placement(on.moe, experts.data(), 6, Out(placement), nullptr));
    on.in.placement = In(placement);
    on.in.load = Out(load);
    ASSERT_MORI_OK(on.Dispatch());
    const Floats rows = on.Rows<float>(on.got.tokens);
    EXPECT_EQ(rows, on.Pick<Floats>({2, 0, 1, 12}, {11, 12, 1, 11}));
    EXPECT_EQ(load, on.Pick<std::vector<int64_t>>({101, 100, 101, 101}, {101, 102, 101, 100}));
    ASSERT_MORI_OK(on.Combine(rows));
    EXPECT_EQ(on.out, on.Pick<Floats>({5, 8}, {55, 108}));
  });
}

TEST(MoeTest, QuantizesOnTheWay) {
  WithLayer({.hidden = 256, .dtype = MORI_FLOAT8_E4M3FN, .scale_bytes = 8}, [](Layer& on) {
    // In bfloat16, each token has 128 values of 448 and then 128 of 1344.
    std::vector<uint16_t> tokens(512);
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = i % 256 < 128 ? 0x43e0 : 0x44a8;
    on.in.tokens = In(tokens);
    on.in.quantize = MORI_FLOAT8_E4M3FN;
    ASSERT_MORI_OK(on.Dispatch());
    EXPECT_EQ(on.Rows<uint8_t>(on.got.tokens, 256), std::vector<uint8_t>(768, 0x7e));
    EXPECT_EQ(on.Rows<float>(on.got.scales, 2), (Floats{1, 3, 1, 3, 1, 3}));
    on.in.flags = MORI_DISPATCH_POWER_OF_TWO | MORI_DISPATCH_COLUMN_SCALES;
    ASSERT_MORI_OK(on.Dispatch());
    const Floats columns = First<float>(8, on.got.scales);
    ASSERT_EQ(columns.size(), 8U);
    EXPECT_EQ((Floats{columns[0], columns[2], columns[4], columns[6]}), (Floats{1, 1, 4, 4}));
  });
}

TEST(MoeTest, ARankMayHaveNoTokens) {
  WithLayer({.layout = MORI_MOE_LAYOUT_EXPERT, .expert_capacity = 2}, [](Layer& on) {
    if (on.rank == 1) {
      on.in.tokens = on.in.expert_ids = on.in.weights = {};
      on.back.out = {};
    }
    mori_buffer rows;
    ASSERT_MORI_OK(on.Dispatch());
    EXPECT_EQ(on.Rows<int32_t>(on.got.expert_ids), on.Pick<Ints>({0, -1, -1, -1}, {2, -1, 3, -1}));
    ASSERT_MORI_OK(mori_moe_combine_buffer(on.moe, 0, &rows));
    ASSERT_MORI_OK(mori_copy(Cpu(), rows, In(on.got.tokens), nullptr));
    on.back.expert_output = In(rows);
    ASSERT_MORI_OK(mori_moe_combine(on.moe, 0, &on.back, nullptr));
    EXPECT_EQ(on.out, on.Pick<Floats>({5, 8}, {0, 0}));
  });
}

TEST(MoeTest, TooManyRowsFailTheCommunicator) {
  WithLayer({.max_received = 2}, [](Layer& on) {
    EXPECT_EQ(on.Dispatch(), MORI_ERROR_RESOURCE_EXHAUSTED);
    EXPECT_NE(std::strstr(mori_error_message(), "max_received"), nullptr) << mori_error_message();
  });
}

TEST(MoeTest, OptionsComeBackAsGiven) {
  OnRanks(1, [](mori_comm* comm, int) {
    const mori_moe_options given{.struct_size = sizeof(given),
                                 .num_experts = 5,
                                 .top_k = 3,
                                 .max_tokens = 7,
                                 .hidden = 4096,
                                 .dtype = MORI_UINT8,
                                 .combine_dtype = MORI_FLOAT16,
                                 .scale_bytes = 12,
                                 .slots = 4,
                                 .blocks = 1,
                                 .layout = MORI_MOE_LAYOUT_EXPERT,
                                 .local_experts = 6,
                                 .max_received = 16,
                                 .alignment = 8,
                                 .flags = MORI_MOE_SPLIT | MORI_MOE_ZERO_PADDING};
    mori_moe_options got{.struct_size = sizeof(got)};
    OwnedMoe moe;
    int64_t bytes = 0;
    ASSERT_MORI_OK(mori_moe_create(comm, &given, moe.out()));
    ASSERT_MORI_OK(mori_moe_get_options(moe, &got));
    EXPECT_EQ(std::memcmp(&got, &given, sizeof(got)), 0);
    ASSERT_MORI_OK(mori_moe_slot_bytes(&given, 1, &bytes));
    EXPECT_GE(bytes, 16 * 4096 * (1 + 2));
    int64_t apart = 0;
    ASSERT_MORI_OK(mori_moe_slot_bytes(&given, 2, &bytes));
    ASSERT_MORI_OK(mori_moe_slot_bytes_on_nodes(&given, 2, 1, &apart));
    EXPECT_GT(apart, bytes);
  });
}

}  // namespace
}  // namespace mori::testing
