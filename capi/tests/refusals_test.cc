// Gives every function each of its arguments wrong in turn, and then all of them right.
#include <array>
#include <bit>
#include <cstring>
#include <fstream>
#include <set>
#include <string>

#include "capi/tests/ranks.h"

namespace mori::testing {
namespace {

// The wrong values that an argument has by its type.
template <class T>
std::vector<T> Spoil(T /*good*/) {
  if constexpr (std::is_pointer_v<T>) return {nullptr};
  return {};
}
template <class Buffer>
  requires requires(Buffer buffer) { buffer.bytes; }
std::vector<Buffer> Spoil(Buffer good) {
  return {{nullptr, good.bytes}, {good.data, -1}, {good.data, INT64_MIN}};
}
std::vector<mori_place> Spoil(mori_place good) {
  return {{nullptr, 0}, {good.memory, -8}, {good.memory, 1 << 30}, {good.memory, INT64_MAX - 7}};
}
std::vector<mori_word> Spoil(mori_word good) {
  std::vector<mori_word> words = {{good.place, 0},
                                  {good.place, MORI_WORD_UINT64 + 1},
                                  {good.place, good.type, 1},
                                  {{good.place.memory, 1}, good.type}};
  for (const mori_place place : Spoil(good.place)) words.push_back({place, good.type});
  return words;
}
std::vector<mori_portions> Spoil(mori_portions good) {
  static constexpr int64_t kNegative = -1;
  static constexpr int64_t kHuge = INT64_MAX;
  return {{nullptr, nullptr, 1},    {good.counts, nullptr, 0}, {good.counts, nullptr, 2},
          {&kNegative, nullptr, 1}, {&kHuge, nullptr, 1},      {good.counts, &kNegative, 1},
          {good.counts, &kHuge, 1}};
}

// A good value, and then wrong ones.
template <class T>
struct Arg {
  template <std::convertible_to<T> Good>
  Arg(const Good& good) : Arg(good, Spoil(T{good})) {}  // NOLINT(google-explicit-constructor)
  Arg(T good, std::vector<T> wrong) : values(std::move(wrong)) {
    values.insert(values.begin(), good);
  }

  std::vector<T> values;
};

Arg<int32_t> Between(int32_t low, int32_t high) { return {low, {low - 1, high + 1, INT32_MIN}}; }
Arg<int64_t> Size(int64_t good) { return {good, {-1, INT64_MIN, INT64_MAX}}; }
template <class T>
Arg<T*> Optional(T* good) {
  return {good, {}};
}
// The values of a buffer whose size follows from the other arguments: another size is wrong too.
template <class Buffer>
Arg<Buffer> Exact(Buffer good) {
  Arg<Buffer> arg = good;
  arg.values.insert(arg.values.end(), {{good.data, good.bytes - 1}, {good.data, INT64_MAX}});
  return arg;
}

int32_t GatherAlone(void* /*user*/, const void* mine, void* all, int64_t bytes) {
  std::memcpy(all, mine, bytes);
  return 0;
}

#define TRY(function, ...) Try(#function, function, __VA_ARGS__)
#define TRY_WRONG(function, ...) \
  tried_.insert(#function);      \
  ExpectRefused([&] { return function(__VA_ARGS__); })

class Refusals {
 public:
  explicit Refusals(mori_comm* comm) : comm_(comm) {}

  void Devices();
  void Communicators();
  void Memory();
  void Collectives();
  void Plans();
  void Exchanges();
  void Shmem();
  void Transfers();
  void Rdma();
  void Queues();

  const std::set<std::string>& tried() const { return tried_; }

 private:
  template <class... Params>
  void Try(const char* name, mori_status (*function)(Params...),
           const std::type_identity_t<Arg<Params>>&... args) {
    TryEach(name, {args.values.size()...}, [&](size_t which, size_t value) {
      return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        return function(args.values[kIndex == which ? value : 0]...);
      }(std::index_sequence_for<Params...>());
    });
  }

  void TryEach(const char* name, const std::vector<size_t>& counts,
               const std::function<mori_status(size_t, size_t)>& call) {
    tried_.insert(name);
    for (size_t which = 0; which < counts.size(); ++which) {
      for (size_t value = 1; value < counts[which]; ++value) {
        SCOPED_TRACE(::testing::Message() << name << ", argument " << which << ", value " << value);
        ExpectRefused([&] { return call(which, value); });
      }
    }
    EXPECT_MORI_OK(call(0, 0)) << ", in " << name;
  }

  // Expects `call` to be refused, to leave a new message, and to write no result.
  void ExpectRefused(const std::function<mori_status()>& call) {
    using Bytes = std::array<char, sizeof(Results)>;
    const auto before = std::bit_cast<Bytes>(out_);
    mori_dtype_parse("stale", nullptr);
    const std::string stale = mori_error_message();
    const mori_status status = call();
    EXPECT_TRUE(status == MORI_ERROR_INVALID_ARGUMENT || status == MORI_ERROR_RESOURCE_EXHAUSTED)
        << status << ": " << mori_error_message();
    EXPECT_NE(mori_error_message(), stale);
    EXPECT_TRUE(std::bit_cast<Bytes>(out_) == before);
  }

  // Tries each wrong value of a field of the struct that `call` takes.
  template <class Struct, class Field>
  void TryField(const char* name, Struct& args, Field& field, const Arg<Field>& arg,
                const std::function<mori_status()>& call) {
    const Struct good = args;
    for (size_t value = 1; value < arg.values.size(); ++value) {
      SCOPED_TRACE(::testing::Message() << name << ", value " << value);
      field = arg.values[value];
      ExpectRefused(call);
    }
    args = good;
  }

  struct Results {
    int32_t number, other;
    int64_t bytes;
    uint64_t word;
    void* pointer;
    const char* text;
    mori_device* device;
    mori_graph* graph;
    mori_comm* comm;
    mori_symmetric* memory;
    mori_collectives* collectives;
    mori_moe* moe;
    mori_shmem* shmem;
    mori_agent* agent;
    mori_region* local_region;
    mori_remote_region* remote_region;
    mori_batch* batch;
    mori_transfer* transfer;
    mori_notices* notices;
    mori_agent_info agent_info{.struct_size = sizeof(mori_agent_info)};
    mori_remote_region_info remote_info{.struct_size = sizeof(mori_remote_region_info)};
    mori_batch_info batch_info{.struct_size = sizeof(mori_batch_info)};
    mori_notice notice{.struct_size = sizeof(mori_notice)};
    mori_counters counters{.struct_size = sizeof(mori_counters)};
    mori_rdma_region* region;
    mori_rdma_remote* remote;
    mori_rdma_queue* queue;
    mori_rdma_endpoint* endpoint;
    mori_rdma_port port;
    mori_rdma_completion completion;
    mori_rdma_endpoint_info endpoint_info{.struct_size = sizeof(mori_rdma_endpoint_info)};
    mori_queue_context* queue_context;
    mori_queue_region* queue_region;
    mori_queue_endpoint* queue_endpoint;
    mori_queue_address addresses[2];
    char view[MORI_QUEUE_VIEW_BYTES];
    mori_const_buffer descriptor;
    mori_buffer buffer;
    mori_device_info device_info{.struct_size = sizeof(mori_device_info)};
    mori_job_info job{.struct_size = sizeof(mori_job_info)};
    mori_collectives_options collectives_options{.struct_size = sizeof(mori_collectives_options)};
    mori_moe_options moe_options{.struct_size = sizeof(mori_moe_options)};
    mori_moe_received received{.struct_size = sizeof(mori_moe_received)};
    char data[MORI_UNIQUE_ID_BYTES];
  };

  mori_comm* comm_;
  std::set<std::string> tried_;
  Results out_{};
  const Floats floats_ = {1, 2, 3, 4};
  const mori_const_buffer input_ = In(floats_);
  const mori_buffer output_{out_.data, input_.bytes};
  const Arg<void*> stream_{nullptr, {MORI_BLOCKING}};
  const Arg<void*> any_stream_{MORI_BLOCKING, {}};
  const Arg<int32_t> dtype_ = Between(MORI_FLOAT32, MORI_FLOAT64);
  const Arg<int32_t> zero_ = Between(0, 0);  // the only rank, or slot
  const mori_moe_options plan_{.struct_size = sizeof(plan_),
                               .num_experts = 2,
                               .top_k = 2,
                               .max_tokens = 1,
                               .hidden = 4,
                               .dtype = MORI_FLOAT32,
                               .scale_bytes = 4,
                               .layout = MORI_MOE_LAYOUT_EXPERT,
                               .flags = MORI_MOE_SPLIT};
};

void Refusals::Devices() {
  TRY(mori_set_interrupt_check, {nullptr, {}}, Optional<void>(nullptr));
  TRY(mori_set_log_callback, {nullptr, {}}, Optional<void>(nullptr), Between(0, MORI_LOG_INFO));
  TRY(mori_dtype_parse, {"bf16", {nullptr, "", "bf17"}}, &out_.number);
  TRY(mori_dtype_name, dtype_, &out_.text);
  TRY(mori_opaque_dtype, {"int8", {nullptr}}, &out_.number);
  TRY(mori_device_count, Between(MORI_DEVICE_CPU, MORI_DEVICE_HIP), &out_.number);
  TRY(mori_device_open, {"cpu", {nullptr, "", "abacus", "cuda:x"}}, &out_.device);
  TRY(mori_device_get_info, Cpu(), &out_.device_info);
  TRY(mori_allocate, Cpu(), Size(8), &out_.pointer);
  TRY(mori_free, Cpu(), {out_.pointer, {&out_}});
  ExpectRefused([&] { return mori_free(Cpu(), out_.pointer); });
  TRY(mori_copy, Cpu(), Exact(output_), Exact(input_), stream_);
  TRY(mori_stream_create, Cpu(), &out_.pointer);
  TRY(mori_stream_destroy, Cpu(), {out_.pointer, {&out_}});
  TRY(mori_stream_is_capturing, Cpu(), stream_, &out_.number);
  TRY(mori_stream_is_idle, Cpu(), stream_, &out_.number);
  TRY(mori_synchronize, Cpu(), stream_);
  const mori_enqueue nothing = [](void*) { return MORI_OK; };
  TRY(mori_graph_capture, Cpu(), stream_, nothing, Optional<void>(nullptr), &out_.graph);
  TRY(mori_graph_launch, out_.graph, stream_);
  TRY(mori_graph_destroy, Optional(out_.graph));
}

void Refusals::Communicators() {
  const mori_comm_options negative{.struct_size = sizeof(negative), .timeout_ms = -1};
  const mori_comm_options unsized{};
  const Arg<const mori_comm_options*> options{nullptr, {&negative, &unsized}};
  const Arg<int32_t> size{1, {0, -1, INT32_MAX}};
  TRY(mori_get_job_info, &out_.job);
  TRY(mori_comm_from_env, options, &out_.comm);
  TRY(mori_comm_destroy, Optional(out_.comm));
  TRY(mori_unique_id, +out_.data, {MORI_UNIQUE_ID_BYTES, {-1, 0, MORI_UNIQUE_ID_BYTES - 1}});
  TRY(mori_comm_from_id, {out_.data, {nullptr, "", "mori/"}}, zero_, size, options, &out_.comm);
  mori_comm_destroy(out_.comm);
  TRY(mori_comm_from_callback, &GatherAlone, Optional<void>(nullptr), zero_, size, options,
      &out_.comm);
  mori_comm* const failing = out_.comm;
  TRY(mori_comm_abort, failing);
  TRY(mori_comm_shrink, failing, &out_.number, {1, {0, -1}}, &out_.comm);
  mori_comm_destroy(failing);
  mori_comm_destroy(out_.comm);
  TRY(mori_comm_split, comm_, 0, 0, &out_.comm);
  mori_comm_destroy(out_.comm);
  TRY(mori_comm_rank, comm_, &out_.number);
  TRY(mori_comm_size, comm_, &out_.number);
  TRY(mori_comm_device, comm_, &out_.device);
  TRY(mori_comm_check, comm_);
  TRY(mori_comm_synchronize, comm_, stream_);
  TRY(mori_comm_host_barrier, comm_);
  TRY(mori_comm_counters, comm_, {0, {-1, 1}}, &out_.counters);
  TRY(mori_comm_set_timeout, comm_, {5000, {0, -1, INT64_MIN}});
}

void Refusals::Memory() {
  TRY(mori_symmetric_register, comm_, output_, &out_.memory);
  TRY(mori_symmetric_free, comm_, out_.memory);
  TRY(mori_symmetric_allocate, comm_, Size(64), &out_.memory);
  mori_symmetric* const memory = out_.memory;
  TRY(mori_symmetric_local, memory, &out_.buffer);
  TRY(mori_symmetric_peer, memory, zero_, &out_.buffer);
  TRY(mori_symmetric_get_pointer, mori_place{memory, 8}, uint32_t{MORI_LAYOUT_VERSION},
      Exact(mori_buffer{out_.data, MORI_SYMMETRIC_PTR_BYTES}));
  TRY(mori_symmetric_clone, memory, &out_.memory);
  TRY(mori_symmetric_destroy, Optional(out_.memory));
  mori_symmetric_destroy(memory);
}

void Refusals::Collectives() {
  const mori_collectives_options blocks{.struct_size = sizeof(blocks), .blocks = int64_t{1} << 32};
  const mori_collectives_options room{.struct_size = sizeof(room), .workspace_bytes = -1};
  TRY(mori_collectives_create, comm_, {nullptr, {&blocks, &room}}, &out_.collectives);
  mori_collectives* const own = out_.collectives;
  TRY(mori_collectives_get_options, own, &out_.collectives_options);
  TRY(mori_collectives_algorithm_for, own, {8, {-1}}, &out_.number);
  const Arg<mori_const_buffer> input = Exact(input_);
  const Arg<mori_buffer> output = Exact(output_);
  const Arg<int32_t> op = Between(MORI_SUM, MORI_AVG);
  TRY(mori_all_reduce, own, input, output, dtype_, op,
      Between(MORI_ALGORITHM_AUTO, MORI_ALGORITHM_RECURSIVE_DOUBLING), stream_);
  TRY(mori_reduce_scatter, own, input, output, dtype_, op, stream_);
  TRY(mori_all_gather, own, input, output, dtype_, stream_);
  TRY(mori_broadcast, own, output, dtype_, zero_, stream_);
  TRY(mori_all_to_all, own, input, output, dtype_, stream_);
  const int64_t count = 4;
  const mori_portions all{&count, nullptr, 1};
  TRY(mori_all_to_all_v, own, input, all, output, all, dtype_, stream_);
  TRY(mori_barrier, own, stream_);
  TRY(mori_collectives_destroy, Optional(own));
}

void Refusals::Plans() {
  TRY(mori_moe_slot_bytes, &plan_, {1, {0, -1, INT32_MAX}}, &out_.bytes);
  TRY(mori_moe_slot_bytes_on_nodes, &plan_, {2, {0, -1, INT32_MAX}}, {1, {-1, INT32_MAX}},
      &out_.bytes);
  mori_moe_options options = plan_;
  const auto create = [&] { return mori_moe_create(comm_, &options, &out_.moe); };
  for (int32_t* field : {&options.num_experts, &options.top_k, &options.dtype,
                         &options.combine_dtype, &options.slots, &options.layout}) {
    TryField("an int32 option", options, *field, {0, {-1, INT32_MIN, INT32_MAX}}, create);
  }
  for (int64_t* field : {&options.max_tokens, &options.hidden, &options.scale_bytes,
                         &options.alignment, &options.expert_capacity}) {
    TryField("an int64 option", options, *field, Size(0), create);
  }
  TryField("flags", options, options.flags, {0, {8, uint64_t{1} << 63}}, create);

  TRY(mori_moe_create, comm_, &plan_, &out_.moe);
  mori_moe* const moe = out_.moe;
  TRY(mori_moe_get_options, moe, &out_.moe_options);
  TRY(mori_moe_route_bytes, moe, Size(1), &out_.bytes);
  TRY(mori_moe_experts_of, moe, zero_, &out_.number, &out_.other);
  TRY(mori_moe_get_received, moe, zero_, &out_.received);
  TRY(mori_moe_combine_buffer, moe, zero_, &out_.buffer);
  TRY(mori_moe_placement_bytes, moe, &out_.bytes);
  std::vector<int64_t> table(out_.bytes);
  const mori_buffer good{table.data(), out_.bytes};
  Arg<mori_buffer> placement = good;
  placement.values.push_back({good.data, good.bytes - 1});
  const Ints experts = {1, 0};
  const Ints unknown = {1, 2};
  TRY(mori_moe_write_placement, moe, {experts.data(), {nullptr, unknown.data()}}, Size(2),
      placement, stream_);
  TRY(mori_moe_destroy, Optional(moe));
}

void Refusals::Exchanges() {
  OwnedMoe moe;
  ASSERT_MORI_OK(mori_moe_create(comm_, &plan_, moe.out()));
  const Ints ids = {0, 1};
  const Floats pair = {1, 2};
  std::vector<int64_t> memory(128);
  mori_buffer route = Out(memory);
  mori_buffer placement = {&memory[64]};
  mori_buffer rows;
  ASSERT_MORI_OK(mori_moe_route_bytes(moe, 1, &route.bytes));
  ASSERT_MORI_OK(mori_moe_placement_bytes(moe, &placement.bytes));
  ASSERT_MORI_OK(mori_moe_write_placement(moe, ids.data(), 2, placement, nullptr));
  ASSERT_MORI_OK(mori_moe_combine_buffer(moe, 0, &rows));
  const auto at_least = []<class Buffer>(Buffer good) {
    Arg<Buffer> arg = good;
    arg.values.push_back({good.data, good.bytes - 1});
    return arg;
  };

  mori_dispatch_args in{.struct_size = sizeof(in),
                        .tokens = input_,
                        .id_dtype = MORI_INT32,
                        .expert_ids = In(ids),
                        .weights = In(pair),
                        .route = route,
                        .scales = {pair.data(), 4},
                        .scale_bytes = 4,
                        .placement = In(placement),
                        .load = {&memory[126], 16}};
  mori_moe_received kept{.struct_size = sizeof(kept),
                         .capacity = 2,
                         .count = {out_.data, 4},
                         .tokens = {out_.data + 16, 32},
                         .scales = {out_.data + 48, 8},
                         .expert_ids = {out_.data + 64, 8},
                         .weights = {out_.data + 80, 8},
                         .source_ranks = {out_.data + 96, 8},
                         .source_indices = {out_.data + 112, 8},
                         .expert_counts = {out_.data + 128, 8},
                         .expert_offsets = {out_.data + 144, 12}};
  const auto dispatch = [&] { return mori_moe_dispatch(moe, 0, &in, &kept, nullptr); };
  for (mori_const_buffer* field : {&in.tokens, &in.expert_ids, &in.weights, &in.scales})
    TryField("an input", in, *field, Exact(*field), dispatch);
  TryField("route", in, in.route, at_least(route), dispatch);
  TryField("placement", in, in.placement, at_least(in.placement), dispatch);
  TryField("load", in, in.load, Exact(in.load), dispatch);
  for (int64_t* field : {&in.hidden, &in.scale_bytes})
    TryField("a width", in, *field, Size(0), dispatch);
  for (mori_dtype* field : {&in.dtype, &in.id_dtype, &in.quantize})
    TryField("a dtype", in, *field, {0, {-1, MORI_FLOAT64, MORI_FLOAT64 + 1}}, dispatch);
  TryField("flags", in, in.flags, {0, {8}}, dispatch);
  TryField("capacity", kept, kept.capacity, Size(2), dispatch);
  for (mori_buffer* field :
       {&kept.count, &kept.tokens, &kept.scales, &kept.expert_ids, &kept.weights,
        &kept.source_ranks, &kept.source_indices, &kept.expert_counts, &kept.expert_offsets}) {
    TryField("an array of out", kept, *field, Exact(*field), dispatch);
  }
  TRY(mori_moe_dispatch, moe, zero_, &in, {&kept, {}}, stream_);

  mori_combine_args back{.struct_size = sizeof(back),
                         .expert_output = In(rows),
                         .route = In(route),
                         .out = output_,
                         .flags = MORI_COMBINE_WEIGHT_GRADIENTS,
                         .weights = In(pair),
                         .weight_gradient_rows = In(pair),
                         .weight_gradients = {out_.data + 16, 8}};
  const auto combine = [&] { return mori_moe_combine(moe, 0, &back, nullptr); };
  for (mori_const_buffer* field : {&back.expert_output, &back.weights, &back.weight_gradient_rows})
    TryField("an input of combine", back, *field, Exact(*field), combine);
  for (mori_buffer* field : {&back.out, &back.weight_gradients})
    TryField("an output of combine", back, *field, Exact(*field), combine);
  TryField("combine's route", back, back.route, at_least(back.route), combine);
  TryField("combine's hidden", back, back.hidden, Size(0), combine);
  TryField("combine's dtype", back, back.dtype, {0, {-1, MORI_INT32}}, combine);
  TryField("combine's flags", back, back.flags, {0, {4}}, combine);
  TRY(mori_moe_combine, moe, zero_, &back, stream_);

  mori_moe_received small = kept;
  --small.tokens.bytes;
  TRY(mori_moe_dispatch_send, moe, zero_, &in, stream_);
  TRY(mori_moe_dispatch_receive, moe, zero_, {&kept, {&small}}, stream_);
  TRY(mori_moe_combine_send, moe, zero_, &back, stream_);
  TRY(mori_moe_combine_receive, moe, zero_, stream_);
}

void Refusals::Shmem() {
  OwnedSymmetric memory;
  ASSERT_MORI_OK(mori_symmetric_allocate(comm_, 64, memory.out()));
  TRY(mori_shmem_create, comm_, &out_.shmem);
  mori_shmem* const own = out_.shmem;
  const mori_place place{memory, 16};
  const mori_word word{{memory, 0}, MORI_WORD_UINT64};
  const Arg<mori_buffer> fetched = Exact(mori_buffer{&out_.word, 8});
  const Arg<int32_t> compare = Between(MORI_COMPARE_EQ, MORI_COMPARE_LE);
  const uint64_t one = 1;
  Arg<mori_const_buffer> from = input_;
  Arg<mori_buffer> to = output_;
  from.values.push_back({out_.data, 49});  // one byte past the end
  to.values.push_back({out_.data, 49});
  for (void* stream : {MORI_BLOCKING, static_cast<void*>(nullptr)}) {
    TRY(mori_shmem_put, own, place, from, zero_, Optional(stream));
    TRY(mori_shmem_get, own, to, place, zero_, Optional(stream));
    TRY(mori_shmem_put_signal, own, place, from, word.place, one,
        Between(MORI_SIGNAL_SET, MORI_SIGNAL_ADD), zero_, Optional(stream));
    TRY(mori_shmem_atomic, own, Between(MORI_ATOMIC_ADD, MORI_ATOMIC_SWAP), word, one, zero_,
        fetched, Optional(stream));
    TRY(mori_shmem_compare_swap, own, word, one, one, zero_, fetched, Optional(stream));
    TRY(mori_shmem_put_value, own, word, one, zero_, Optional(stream));
    TRY(mori_shmem_wait_until, own, word, compare, one, Between(MORI_ANY_RANK, 0),
        Optional(stream));
  }
  TRY(mori_shmem_get_value, own, word, zero_, &out_.word);
  TRY(mori_shmem_test, own, word, compare, one, &out_.number);
  TRY(mori_shmem_fence, own, any_stream_);
  TRY(mori_shmem_quiet, own, any_stream_);
  TRY(mori_shmem_barrier, own, any_stream_);
  TRY(mori_shmem_get_context, own, uint32_t{MORI_LAYOUT_VERSION},
      Exact(mori_buffer{out_.data, MORI_SHMEM_CONTEXT_BYTES}));
  TRY(mori_shmem_destroy, Optional(own));
}

void Refusals::Transfers() {
  const mori_const_buffer name{"ours", 4};
  const mori_const_buffer peer_name{"theirs", 6};
  mori_agent_options options{.struct_size = sizeof(options)};
  const auto create = [&] { return mori_agent_create(name, &options, &out_.agent); };
  TryField("listen", options, options.listen, {nullptr, {"127.0.0.1:65536"}}, create);
  TryField("timeout_ms", options, options.timeout_ms, Size(0), create);
  TryField("link", options, options.link, Between(0, MORI_LINK_CHOICE_LIBFABRIC), create);
  TryField("queue_depth", options, options.queue_depth, {0, {-1, 1}}, create);
  TRY(mori_agent_create, name, {&options, {}}, &out_.agent);
  mori_agent* const agent = out_.agent;
  ASSERT_MORI_OK(mori_agent_create(peer_name, nullptr, &out_.agent));
  mori_agent* const peer = out_.agent;
  TRY(mori_agent_get_info, peer, &out_.agent_info);
  TRY(mori_agent_connect, agent, {out_.agent_info.address, {nullptr, "127.0.0.1:0"}},
      Optional<const char>(nullptr), &out_.descriptor);

  const Arg<uint64_t> flags{0, {2}};
  TRY(mori_region_register, agent, Optional(Cpu()), output_, flags, &out_.local_region);
  mori_region* const local = out_.local_region;
  TRY(mori_region_allocate, peer, Optional(Cpu()), Size(16), flags, &out_.local_region);
  mori_region* const target = out_.local_region;
  TRY(mori_region_buffer, target, &out_.buffer);
  TRY(mori_region_descriptor, target, &out_.descriptor);
  TRY(mori_agent_attach, agent, Exact(out_.descriptor), &out_.remote_region);
  mori_remote_region* const remote = out_.remote_region;
  TRY(mori_remote_region_get_info, remote, &out_.remote_info);
  TRY(mori_agent_link, {agent, {nullptr, peer}}, local, remote, &out_.number);

  const std::array<mori_region*, 2> not_ours = {nullptr, target};
  TRY(mori_queue_endpoint_on_regions, Cpu(), {&local, {nullptr, not_ours.data(), &not_ours[1]}},
      Size(1), &remote, {1, {0, -1, INT64_MAX}}, Between(0, 16384), {0, {-1}}, +out_.addresses,
      &out_.queue_endpoint);
  mori_queue_endpoint_destroy(out_.queue_endpoint);

  const std::vector<int64_t> eight = {8};
  const std::vector<int64_t> nine = {9};
  mori_pieces part{local, remote, In(eight), In(eight), In(eight)};
  constexpr int64_t kEach = sizeof(part);
  const auto prepare = [&] {
    return mori_batch_prepare(agent, MORI_DIRECTION_WRITE, &part, 1, kEach, &out_.batch);
  };
  TryField("local", part, part.local, {local, {nullptr, target}}, prepare);
  TryField("remote", part, part.remote, {remote, {nullptr}}, prepare);
  for (mori_const_buffer* field : {&part.local_offsets, &part.remote_offsets, &part.sizes}) {
    Arg<mori_const_buffer> array = Exact(*field);
    array.values.push_back(In(nine));  // one byte past the end
    TryField("an array of pieces", part, *field, array, prepare);
  }
  TRY(mori_batch_prepare, agent, Between(MORI_DIRECTION_WRITE, MORI_DIRECTION_READ), &part,
      {1, {0, -1, INT64_MAX}}, Size(kEach), &out_.batch);
  TRY(mori_batch_get_info, out_.batch, &out_.batch_info);
  const mori_post_options unknown{.struct_size = sizeof(unknown), .flags = 4};
  const mori_post_options null{.struct_size = sizeof(null), .notification = {nullptr, 1}};
  const mori_post_options both{.struct_size = sizeof(both), .stream = &out_, .event = &out_};
  TRY(mori_batch_post, out_.batch, {nullptr, {&unknown, &null, &both}}, &out_.transfer);
  const Arg<int64_t> timeout{20'000, {-1, INT64_MIN}};
  mori_transfer* const none = nullptr;
  const Arg<mori_transfer* const*> transfers{&out_.transfer, {nullptr, &none}};
  TRY(mori_transfer_wait, out_.transfer, timeout, &out_.number);
  TRY(mori_transfer_wait_all, transfers, Size(1), timeout, &out_.number);
  TRY(mori_transfer_wait_any, transfers, Size(1), timeout, &out_.bytes);
  TRY(mori_transfer_cancel, out_.transfer);
  TRY(mori_transfer_destroy, Optional(out_.transfer));
  TRY(mori_batch_destroy, Optional(out_.batch));

  TRY(mori_agent_notify, agent, peer_name, input_);
  TRY(mori_agent_notifications, peer, timeout, &out_.notices, &out_.bytes);
  TRY(mori_notices_get, out_.notices, {0, {-1, 1}}, &out_.notice);
  TRY(mori_notices_destroy, Optional(out_.notices));
  TRY(mori_agent_lost_peers, peer, {0, {-1}}, &out_.notices, &out_.bytes);
  TRY(mori_agent_counters, agent, peer_name, &out_.counters);
  TRY(mori_agent_revoke, peer, name);
  TRY(mori_region_deregister, local);
  TRY(mori_agent_close, agent);
  TRY(mori_agent_destroy, Optional(agent));
  TRY(mori_remote_region_destroy, Optional(remote));
  TRY(mori_region_destroy, Optional(local));
  mori_region_destroy(target);
  mori_agent_destroy(peer);
}

// The refusals that need no RDMA device. rdma_test.cc has the rest.
void Refusals::Rdma() {
  constexpr int64_t kEach = sizeof(mori_rdma_port);
  for (const int64_t each : {int64_t{0}, int64_t{-8}, kEach - 1, int64_t{1} << 20}) {
    TRY_WRONG(mori_rdma_list_ports, nullptr, &out_.port, 1, each, &out_.bytes);
  }
  TRY_WRONG(mori_rdma_list_ports, nullptr, nullptr, 1, kEach, &out_.bytes);
  TRY_WRONG(mori_rdma_list_ports, nullptr, &out_.port, -1, kEach, &out_.bytes);
  TRY_WRONG(mori_rdma_list_ports, nullptr, &out_.port, 1, kEach, nullptr);
  TRY_WRONG(mori_rdma_context_open, nullptr, nullptr);
  TRY_WRONG(mori_rdma_region_register, nullptr, nullptr, output_, 0, &out_.region);
  TRY_WRONG(mori_rdma_region_descriptor, nullptr, &out_.descriptor);
  for (const mori_const_buffer descriptor : Arg<mori_const_buffer>(input_).values) {
    TRY_WRONG(mori_rdma_remote_parse, descriptor, &out_.remote);
  }
  TRY_WRONG(mori_rdma_remote_bytes, nullptr, &out_.bytes);
  TRY_WRONG(mori_rdma_queue_create, nullptr, 0, &out_.queue);
  TRY_WRONG(mori_rdma_queue_poll, nullptr, &out_.completion, 1, sizeof(out_.completion), 0,
            &out_.bytes);
  TRY_WRONG(mori_rdma_queue_arm, nullptr, &out_.number);
  const mori_rdma_request request{.op = MORI_RDMA_SEND};
  TRY_WRONG(mori_rdma_endpoint_create, nullptr, nullptr, &out_.endpoint);
  TRY_WRONG(mori_rdma_endpoint_get_info, nullptr, &out_.endpoint_info);
  TRY_WRONG(mori_rdma_endpoint_connect, nullptr, input_);
  TRY_WRONG(mori_rdma_endpoint_post, nullptr, &request, 1, sizeof(request));
  TRY_WRONG(mori_rdma_endpoint_execute, nullptr, &request, sizeof(request));
  TRY_WRONG(mori_rdma_endpoint_check, nullptr);
  TRY_WRONG(mori_rdma_endpoint_abort, nullptr);
  TRY(mori_rdma_context_destroy, Optional<mori_rdma_context>(nullptr));
  TRY(mori_rdma_region_deregister, Optional<mori_rdma_region>(nullptr));
  TRY(mori_rdma_remote_destroy, Optional<mori_rdma_remote>(nullptr));
  TRY(mori_rdma_queue_destroy, Optional<mori_rdma_queue>(nullptr));
  TRY(mori_rdma_endpoint_destroy, Optional<mori_rdma_endpoint>(nullptr));
}

void Refusals::Queues() {
  TRY(mori_queue_context_open, Cpu(), {MORI_QUEUE_CONTEXT_WITHOUT_NIC, {2}}, &out_.queue_context);
  mori_queue_context* const context = out_.queue_context;
  TRY(mori_queue_region_register, context, Optional(Cpu()), output_,
      Between(0, MORI_RDMA_ACCESS_LOCAL), &out_.queue_region);
  TRY(mori_queue_region_addresses, out_.queue_region, &out_.addresses[0], &out_.addresses[1]);

  mori_queue_endpoint_options options{.struct_size = sizeof(options)};
  const auto create = [&] {
    return mori_queue_endpoint_create(context, &options, &out_.queue_endpoint);
  };
  TryField("listen", options, options.listen, {nullptr, {"127.0.0.1:65536"}}, create);
  TryField("timeout_ms", options, options.timeout_ms, {0, {-1}}, create);
  for (int32_t* field : {&options.send_depth, &options.receive_depth})
    TryField("a depth", options, *field, Between(0, 16384), create);
  TryField("gid_index", options, options.gid_index, {0, {1}}, create);
  TryField("flags", options, options.flags,
           {0, {32, MORI_QUEUE_ENDPOINT_PROXY | MORI_QUEUE_ENDPOINT_DIRECT}}, create);
  TRY(mori_queue_endpoint_create, context, {&options, {}}, &out_.queue_endpoint);
  mori_queue_endpoint* const endpoint = out_.queue_endpoint;
  TRY(mori_queue_endpoint_handle, endpoint, &out_.descriptor);
  TRY(mori_queue_endpoint_connect, endpoint, out_.descriptor);
  TRY(mori_queue_endpoint_get_view, endpoint, uint32_t{MORI_LAYOUT_VERSION},
      Exact(mori_buffer{out_.view, sizeof(out_.view)}));
  TRY(mori_queue_endpoint_check, endpoint);
  TRY(mori_queue_endpoint_abort, endpoint);
  TRY(mori_queue_context_destroy, Optional(context));
  TRY(mori_queue_region_deregister, Optional(out_.queue_region));
  TRY(mori_queue_endpoint_destroy, Optional(endpoint));
}

// The functions of mori.h that return a status. Its other functions take no argument.
std::set<std::string> DeclaredFunctions() {
  const std::string start = "mori_status ";
  std::set<std::string> names;
  std::ifstream header("capi/mori.h");
  for (std::string line; std::getline(header, line);) {
    if (line.starts_with(start))
      names.insert(line.substr(start.size(), line.find('(') - start.size()));
  }
  return names;
}

TEST(RefusalsTest, EveryFunctionRefusesBadArgumentsAndThenWorks) {
  OnRanks(1, [](mori_comm* comm, int) {
    Refusals refusals(comm);
    refusals.Devices();
    refusals.Communicators();
    refusals.Memory();
    refusals.Collectives();
    refusals.Plans();
    refusals.Exchanges();
    refusals.Shmem();
    refusals.Transfers();
    refusals.Rdma();
    refusals.Queues();
    EXPECT_MORI_OK(mori_comm_check(comm));
    std::set<std::string> left = DeclaredFunctions();
    for (const std::string& name : refusals.tried()) EXPECT_EQ(left.erase(name), 1U) << name;
    for (const std::string& name : left) ADD_FAILURE() << name << " is not tried here";
  });
}

TEST(RefusalsTest, RdmaHasAPortOrSaysWhyNot) {
  mori_rdma_port port{};
  int64_t count = -1;
  const mori_status listed = mori_rdma_list_ports(Cpu(), &port, 1, sizeof(port), &count);
  Owned<mori_rdma_context, mori_rdma_context_destroy> context;
  EXPECT_EQ(mori_rdma_context_open(nullptr, context.out()), listed);
  if (listed == MORI_OK) {
    EXPECT_GE(count, 1);
    EXPECT_STRNE(port.device, "");
  } else {
    EXPECT_EQ(listed, MORI_ERROR_FAILED_PRECONDITION);
    EXPECT_TRUE(std::string(mori_error_message()).starts_with("RDMA is unavailable: "));
    EXPECT_EQ(count, -1);
  }
}

TEST(RefusalsTest, ReleasingNullDoesNothing) {
  EXPECT_MORI_OK(mori_free(Cpu(), nullptr));
  EXPECT_MORI_OK(mori_stream_destroy(Cpu(), nullptr));
  EXPECT_MORI_OK(mori_graph_destroy(nullptr));
  EXPECT_MORI_OK(mori_comm_destroy(nullptr));
  EXPECT_MORI_OK(mori_symmetric_destroy(nullptr));
  EXPECT_MORI_OK(mori_collectives_destroy(nullptr));
  EXPECT_MORI_OK(mori_moe_destroy(nullptr));
  EXPECT_MORI_OK(mori_shmem_destroy(nullptr));
}

}  // namespace
}  // namespace mori::testing
