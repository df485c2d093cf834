// RDMA through the C interface, between the cabled devices rxe0 and rxe1 of tests/guest.
#include <poll.h>

#include <array>
#include <cstddef>
#include <cstdlib>
#include <string>

#include "capi/tests/ranks.h"
#include "gmock/gmock.h"

namespace {
thread_local int64_t allocations = 0;
}

// The library has an operator new of its own, which calls this malloc().
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void* __libc_malloc(size_t size);
extern "C" void* malloc(size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace mori::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::StrEq;

using Context = Owned<mori_rdma_context, mori_rdma_context_destroy>;
using Endpoint = Owned<mori_rdma_endpoint, mori_rdma_endpoint_destroy>;
using Queue = Owned<mori_rdma_queue, mori_rdma_queue_destroy>;
using Region = Owned<mori_rdma_region, mori_rdma_region_deregister>;
using Remote = Owned<mori_rdma_remote, mori_rdma_remote_destroy>;
using Requests = std::vector<mori_rdma_request>;

constexpr int64_t kRequest = sizeof(mori_rdma_request);
constexpr int64_t kCompletion = sizeof(mori_rdma_completion);
constexpr int64_t kPatienceMs = 30'000;

#define EXPECT_FAILS(call, status, text) \
  EXPECT_EQ(call, status);               \
  EXPECT_THAT(mori_error_message(), HasSubstr(text))
#define EXPECT_REFUSED(call, text) EXPECT_FAILS(call, MORI_ERROR_INVALID_ARGUMENT, text)

struct Side {
  void Open(const char* device, const mori_rdma_endpoint_options* options) {
    ASSERT_MORI_OK(mori_rdma_context_open(device, context.out()));
    ASSERT_MORI_OK(mori_rdma_queue_create(context, 0, queue.out()));
    ASSERT_MORI_OK(mori_rdma_endpoint_create(queue, options, endpoint.out()));
    ASSERT_MORI_OK(mori_rdma_endpoint_get_info(endpoint, &info));
    ASSERT_MORI_OK(mori_rdma_region_register(context, nullptr, Out(words),
                                             MORI_RDMA_ACCESS_READ_WRITE, region.out()));
    ASSERT_MORI_OK(mori_rdma_region_descriptor(region, &descriptor));
  }

  mori_status Post(const Requests& requests) const {
    return mori_rdma_endpoint_post(endpoint, requests.data(), std::ssize(requests), kRequest);
  }

  mori_status Execute(const mori_rdma_request& request) const {
    return mori_rdma_endpoint_execute(endpoint, &request, kRequest);
  }

  std::vector<mori_rdma_completion> Take(int64_t wanted) const {
    std::vector<mori_rdma_completion> all(wanted);
    for (int64_t have = 0, count = 1; have < wanted && count > 0; have += count) {
      count = 0;
      EXPECT_MORI_OK(
          mori_rdma_queue_poll(queue, &all[have], wanted - have, kCompletion, kPatienceMs, &count));
      EXPECT_GT(count, 0);
    }
    return all;
  }

  int64_t Ready(int64_t timeout_ms) const {
    mori_rdma_completion completion;
    int64_t count = -1;
    EXPECT_MORI_OK(mori_rdma_queue_poll(queue, &completion, 1, kCompletion, timeout_ms, &count));
    return count;
  }

  auto Done(uint64_t id, mori_rdma_op op, int64_t bytes, uint32_t immediate = 0) const {
    const uint32_t flags = immediate == 0 ? 0 : MORI_RDMA_COMPLETION_IMMEDIATE;
    return FieldsAre(id, MORI_OK, op, StrEq(""), bytes, info.number, flags, immediate, 0U);
  }

  std::vector<uint64_t> words;
  Context context;
  Queue queue;
  Endpoint endpoint;
  Region region;
  mori_rdma_endpoint_info info{.struct_size = sizeof(info)};
  mori_const_buffer descriptor{};
};

class RdmaTest : public ::testing::Test {
 protected:
  void Connect(const mori_rdma_endpoint_options* options = nullptr) {
    a_.Open(nullptr, options);
    b_.Open("rxe1", options);
    ASSERT_MORI_OK(mori_rdma_endpoint_connect(a_.endpoint, b_.info.handle));
    ASSERT_MORI_OK(mori_rdma_endpoint_connect(b_.endpoint, a_.info.handle));
    ASSERT_MORI_OK(mori_rdma_remote_parse(b_.descriptor, remote_.out()));
  }

  // A request between word `local` of side a and word `remote` of side b.
  mori_rdma_request Between(mori_rdma_op op, int64_t local, int64_t remote) {
    return {.op = op,
            .id = static_cast<uint64_t>(local),
            .bytes = 8,
            .local = a_.region,
            .local_offset = local * 8,
            .remote = op == MORI_RDMA_SEND ? nullptr : +remote_,
            .remote_offset = remote * 8};
  }

  Side a_{.words = {1, 2, 3, 0, 0, 0}};
  Side b_{.words = {0, 0, 0, 0, 40, 50}};
  Remote remote_;
};

TEST_F(RdmaTest, ListsAsManyPortsAsFit) {
  struct Newer {
    mori_rdma_port port;
    int64_t unknown = -1;
  };
  std::array<Newer, 3> ports{};
  int64_t count = 0;
  ASSERT_MORI_OK(mori_rdma_list_ports(nullptr, &ports[0].port, 2, sizeof(Newer), &count));
  EXPECT_EQ(count, 4);
  EXPECT_STREQ(ports[1].port.device, "rxe1");
  EXPECT_EQ(ports[1].port.number, 1);
  EXPECT_EQ(ports[1].port.mtu, 4096);
  EXPECT_EQ(ports[1].port.flags, uint32_t{MORI_RDMA_PORT_ETHERNET | MORI_RDMA_PORT_ATOMICS});
  EXPECT_GT(ports[1].port.max_depth, 0);
  EXPECT_EQ(ports[1].unknown, 0);
  EXPECT_EQ(ports[2].unknown, -1);
  EXPECT_REFUSED(mori_rdma_context_open("mlx5_9", a_.context.out()), "rxe0, rxe1");
}

TEST_F(RdmaTest, EveryOperationMovesItsBytes) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  int64_t bytes = 0;
  EXPECT_MORI_OK(mori_rdma_remote_bytes(remote_, &bytes));
  EXPECT_EQ(bytes, 48);
  // What the context has made keeps the device open.
  a_.context.Reset();
  ASSERT_MORI_OK(b_.Post({{.op = MORI_RDMA_RECEIVE, .id = 10, .bytes = 16, .local = b_.region},
                          {.op = MORI_RDMA_RECEIVE, .id = 11}}));
  Requests requests = {Between(MORI_RDMA_SEND, 0, 0),
                       Between(MORI_RDMA_WRITE, 1, 1),
                       Between(MORI_RDMA_WRITE_WITH_IMMEDIATE, 2, 2),
                       Between(MORI_RDMA_READ, 3, 4),
                       Between(MORI_RDMA_FETCH_ADD, 4, 4),
                       Between(MORI_RDMA_COMPARE_SWAP, 5, 5)};
  requests[1].flags = MORI_RDMA_REQUEST_UNSIGNALED;
  requests[2].immediate = 77;
  requests[4].flags = MORI_RDMA_REQUEST_FENCED;
  requests[4].operand = 2;
  requests[5].expected = 50;
  requests[5].operand = 51;
  ASSERT_MORI_OK(a_.Post(requests));
  EXPECT_THAT(
      a_.Take(5),
      ElementsAre(a_.Done(0, MORI_RDMA_SEND, 8), a_.Done(2, MORI_RDMA_WRITE_WITH_IMMEDIATE, 8),
                  a_.Done(3, MORI_RDMA_READ, 8), a_.Done(4, MORI_RDMA_FETCH_ADD, 8),
                  a_.Done(5, MORI_RDMA_COMPARE_SWAP, 8)));
  EXPECT_THAT(b_.Take(2), ElementsAre(b_.Done(10, MORI_RDMA_RECEIVE, 8),
                                      b_.Done(11, MORI_RDMA_RECEIVE, 0, 77)));
  const uint64_t nine = 9;
  EXPECT_MORI_OK(a_.Execute({.op = MORI_RDMA_WRITE,
                             .bytes = 8,
                             .remote = remote_,
                             .remote_offset = 24,
                             .inline_data = &nine}));
  EXPECT_THAT(a_.words, ElementsAre(1, 2, 3, 40, 40, 50));
  EXPECT_THAT(b_.words, ElementsAre(1, 2, 3, 9, 42, 51));
  EXPECT_EQ(a_.Ready(0), 0);
  EXPECT_EQ(a_.Ready(20), 0);
}

TEST_F(RdmaTest, AFailedRequestHasItsCodeAndMessage) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  b_.region.Reset();
  ASSERT_MORI_OK(a_.Post({Between(MORI_RDMA_WRITE, 1, 1)}));
  const mori_rdma_completion failed = a_.Take(1)[0];
  EXPECT_EQ(failed.id, 1U);
  EXPECT_EQ(failed.status, MORI_ERROR_PERMISSION_DENIED);
  EXPECT_FAILS(mori_rdma_endpoint_check(a_.endpoint), MORI_ERROR_PERMISSION_DENIED, "deregistered");
  EXPECT_THAT(failed.message, HasSubstr("deregistered"));
  EXPECT_EQ(b_.words[1], 0U);
}

TEST_F(RdmaTest, ABadRequestStopsItsWholeBatch) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  const auto last = [&](const std::function<void(mori_rdma_request&)>& spoil) {
    Requests requests(100, Between(MORI_RDMA_WRITE, 1, 1));
    spoil(requests.back());
    return a_.Post(requests);
  };
  EXPECT_REFUSED(last([](auto& r) { r.op = 0; }), "request 99: op is 0");
  EXPECT_REFUSED(last([](auto& r) { r.op = 256 + MORI_RDMA_WRITE; }), "op is 259");
  EXPECT_REFUSED(last([](auto& r) { r.flags = 4; }), "flags");
  EXPECT_REFUSED(last([](auto& r) { r.reserved = 1; }), "reserved");
  EXPECT_REFUSED(last([](auto& r) { r.bytes = -1; }), "negative");
  EXPECT_REFUSED(last([](auto& r) { r.local = nullptr; }), "no local region");
  EXPECT_REFUSED(last([](auto& r) { r.remote = nullptr; }), "no remote region");
  EXPECT_REFUSED(last([](auto& r) { r.local_offset = 41; }), "leave the local region");
  EXPECT_REFUSED(last([](auto& r) { r.remote_offset = INT64_MAX; }), "leave the remote region");
  EXPECT_REFUSED(last([&](auto& r) { r.local = b_.region; }), "another device context");
  EXPECT_MORI_OK(a_.Execute(Between(MORI_RDMA_READ, 3, 1)));
  EXPECT_EQ(b_.words[1], 0U);
  EXPECT_EQ(a_.Ready(0), 0);
}

TEST_F(RdmaTest, OtherBadArgumentsAreRefused) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  Region region;
  EXPECT_REFUSED(mori_rdma_region_register(a_.context, nullptr, {nullptr, 8}, 0, region.out()),
                 "buffer is null");
  EXPECT_REFUSED(mori_rdma_region_register(a_.context, Cpu(), Out(a_.words), 256, region.out()),
                 "access is 256");
  EXPECT_REFUSED(mori_rdma_region_register(a_.context, Cpu(), Out(a_.words), 0, nullptr), "region");
  EXPECT_REFUSED(mori_rdma_region_descriptor(a_.region, nullptr), "descriptor");
  EXPECT_REFUSED(mori_rdma_remote_bytes(remote_, nullptr), "bytes");
  Queue queue;
  EXPECT_REFUSED(mori_rdma_queue_create(a_.context, -1, queue.out()), "entries");
  EXPECT_REFUSED(mori_rdma_queue_create(a_.context, 0, nullptr), "queue");
  EXPECT_REFUSED(mori_rdma_queue_arm(a_.queue, nullptr), "fd");
  mori_rdma_completion one;
  int64_t count = 0;
  EXPECT_REFUSED(mori_rdma_queue_poll(a_.queue, nullptr, 1, kCompletion, 0, &count), "completions");
  EXPECT_REFUSED(mori_rdma_queue_poll(a_.queue, &one, 0, kCompletion, 0, &count), "length");
  EXPECT_REFUSED(mori_rdma_queue_poll(a_.queue, &one, 1, 0, 0, &count), "each");
  EXPECT_REFUSED(mori_rdma_queue_poll(a_.queue, &one, 1, kCompletion, -1, &count), "timeout");
  EXPECT_REFUSED(mori_rdma_queue_poll(a_.queue, &one, 1, kCompletion, 0, nullptr), "count");
  Endpoint endpoint;
  const auto create = [&](mori_rdma_endpoint_options options) {
    options.struct_size = sizeof(options);
    return mori_rdma_endpoint_create(a_.queue, &options, endpoint.out());
  };
  EXPECT_REFUSED(create({.timeout_ms = -1}), "timeout");
  EXPECT_REFUSED(create({.port = 2}), "port");
  EXPECT_REFUSED(create({.send_depth = -1}), "send_depth");
  EXPECT_REFUSED(create({.receive_depth = -1}), "receive_depth");
  EXPECT_REFUSED(create({.inline_bytes = -1}), "inline_bytes");
  EXPECT_REFUSED(create({.traffic_class = 256}), "traffic_class");
  EXPECT_REFUSED(create({.service_level = 16}), "service_level");
  EXPECT_REFUSED(create({.gid_index = 1}), "MORI_RDMA_ENDPOINT_GID_INDEX");
  EXPECT_REFUSED(create({.gid_index = 99, .flags = MORI_RDMA_ENDPOINT_GID_INDEX}), "no such GID");
  EXPECT_REFUSED(create({.flags = 8}), "flags");
  EXPECT_REFUSED(mori_rdma_endpoint_create(a_.queue, nullptr, nullptr), "endpoint");
  EXPECT_REFUSED(mori_rdma_endpoint_get_info(a_.endpoint, nullptr), "info");
  EXPECT_REFUSED(mori_rdma_endpoint_connect(a_.endpoint, b_.descriptor), "handle");
  EXPECT_REFUSED(mori_rdma_endpoint_post(a_.endpoint, nullptr, 1, kRequest), "requests");
  EXPECT_REFUSED(mori_rdma_endpoint_execute(a_.endpoint, nullptr, kRequest), "request");
  EXPECT_REFUSED(a_.Execute({.op = MORI_RDMA_RECEIVE}), "receive");
  EXPECT_REFUSED(a_.Execute({.op = MORI_RDMA_FETCH_ADD, .bytes = 4}), "an atomic has 8");
  EXPECT_MORI_OK(mori_rdma_endpoint_check(a_.endpoint));
}

TEST_F(RdmaTest, AccessIsEnforced) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  for (const mori_rdma_access access : {MORI_RDMA_ACCESS_READ_ONLY, MORI_RDMA_ACCESS_LOCAL}) {
    b_.region.Reset();
    remote_.Reset();
    ASSERT_MORI_OK(
        mori_rdma_region_register(b_.context, Cpu(), Out(b_.words), access, b_.region.out()));
    ASSERT_MORI_OK(mori_rdma_region_descriptor(b_.region, &b_.descriptor));
    ASSERT_MORI_OK(mori_rdma_remote_parse(b_.descriptor, remote_.out()));
    EXPECT_EQ(a_.Execute(Between(MORI_RDMA_WRITE, 0, 0)), MORI_ERROR_PERMISSION_DENIED);
    EXPECT_EQ(a_.Execute(Between(MORI_RDMA_READ, 3, 4)),
              access == MORI_RDMA_ACCESS_LOCAL ? MORI_ERROR_PERMISSION_DENIED : MORI_OK);
  }
}

TEST_F(RdmaTest, ElementsOfOtherVersionsWork) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  struct Newer {
    mori_rdma_request request;
    int64_t unknown = 0;
  };
  Newer newer[] = {{Between(MORI_RDMA_WRITE, 0, 0)}, {Between(MORI_RDMA_WRITE, 1, 1), 1}};
  EXPECT_REFUSED(mori_rdma_endpoint_post(a_.endpoint, &newer[0].request, 2, sizeof(Newer)),
                 "request 1: it sets byte " + std::to_string(kRequest));
  newer[1].unknown = 0;
  ASSERT_MORI_OK(mori_rdma_endpoint_post(a_.endpoint, &newer[0].request, 2, sizeof(Newer)));
  mori_rdma_request older = Between(MORI_RDMA_WRITE, 2, 2);
  older.reserved = 1;
  ASSERT_MORI_OK(
      mori_rdma_endpoint_execute(a_.endpoint, &older, offsetof(mori_rdma_request, inline_data)));
  EXPECT_THAT(b_.words, ElementsAre(1, 2, 3, 0, 40, 50));

  uint64_t ids[] = {9, 9, 9};
  int64_t count = 0;
  ASSERT_MORI_OK(mori_rdma_queue_poll(a_.queue, reinterpret_cast<mori_rdma_completion*>(ids), 3, 8,
                                      0, &count));
  EXPECT_THAT(ids, ElementsAre(0, 1, 9));
}

TEST_F(RdmaTest, PostingAndPollingAgainAllocateNothing) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  Remote other;
  allocations = 0;
  const mori_status parsed = mori_rdma_remote_parse(b_.descriptor, other.out());
  ASSERT_GT(allocations, 0) << "the library's are not counted";
  ASSERT_MORI_OK(parsed);
  const Requests requests(100, Between(MORI_RDMA_WRITE, 1, 1));
  std::array<mori_rdma_completion, 100> completions;
  int64_t before = 0;
  for (int round = 0; round < 2; ++round) {
    before = allocations;
    ASSERT_MORI_OK(a_.Post(requests));
    for (int64_t have = 0, count = 0; have < 100; have += count) {
      ASSERT_MORI_OK(mori_rdma_queue_poll(a_.queue, completions.data(), completions.size(),
                                          kCompletion, kPatienceMs, &count));
      ASSERT_GT(count, 0);
    }
  }
  EXPECT_EQ(allocations, before);
}

TEST_F(RdmaTest, AnArmedQueueWakesAnEventLoop) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  pollfd entry{.events = POLLIN};
  ASSERT_MORI_OK(b_.Post({{.op = MORI_RDMA_RECEIVE}}));
  ASSERT_MORI_OK(mori_rdma_queue_arm(b_.queue, &entry.fd));
  EXPECT_EQ(poll(&entry, 1, 0), 0);
  ASSERT_MORI_OK(a_.Execute({.op = MORI_RDMA_SEND}));
  EXPECT_EQ(poll(&entry, 1, kPatienceMs), 1);
  EXPECT_EQ(b_.Ready(0), 1);
}

TEST_F(RdmaTest, ASendThatIsNeverReceivedTimesOut) {
  const mori_rdma_endpoint_options options{.struct_size = sizeof(options), .timeout_ms = 200};
  ASSERT_NO_FATAL_FAILURE(Connect(&options));
  EXPECT_FAILS(a_.Execute({.op = MORI_RDMA_SEND}), MORI_ERROR_TIMEOUT, "no receive");
}

TEST_F(RdmaTest, AnInterruptEndsAPollButFailsAWaitingRequest) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  // The interrupt check polls too, while the call that it interrupts has the thread's array.
  const auto check = [](void* side) -> int32_t { return static_cast<Side*>(side)->Ready(0) == 0; };
  ASSERT_MORI_OK(mori_set_interrupt_check(check, &b_));
  mori_rdma_completion completion;
  int64_t count = 0;
  EXPECT_EQ(mori_rdma_queue_poll(a_.queue, &completion, 1, kCompletion, INT64_MAX, &count),
            MORI_ERROR_INTERRUPTED);
  EXPECT_MORI_OK(mori_rdma_endpoint_check(a_.endpoint));
  EXPECT_EQ(a_.Execute({.op = MORI_RDMA_SEND}), MORI_ERROR_INTERRUPTED);
  ASSERT_MORI_OK(mori_set_interrupt_check(nullptr, nullptr));
  EXPECT_EQ(mori_rdma_endpoint_check(a_.endpoint), MORI_ERROR_INTERRUPTED);
}

TEST_F(RdmaTest, AnAbortCompletesAReceive) {
  ASSERT_NO_FATAL_FAILURE(Connect());
  ASSERT_MORI_OK(b_.Post({{.op = MORI_RDMA_RECEIVE}}));
  ASSERT_MORI_OK(mori_rdma_endpoint_abort(b_.endpoint));
  EXPECT_EQ(b_.Take(1)[0].status, MORI_ERROR_ABORTED);
}

}  // namespace
}  // namespace mori::testing
