// Tries the limits of docs/limits.md, in a process that cannot take much memory.
#include <sys/resource.h>

#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "mori/io/agent.h"
#include "mori/ops/collectives/collectives.h"
#include "mori/ops/moe/moe.h"
#include "mori/queue/context.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using Try = std::function<absl::Status(int64_t)>;

std::map<std::string, int64_t> RefusalsInTable() {
  std::map<std::string, int64_t> limits;
  std::ifstream page("docs/limits.md");
  for (std::string line; std::getline(page, line);) {
    if (!line.ends_with("| Refused |")) continue;
    const std::vector<std::string> cells = absl::StrSplit(line.substr(2), " | ");
    absl::string_view text = cells[1];
    const bool is_power = absl::ConsumePrefix(&text, "2^");
    int64_t number = 0;
    EXPECT_TRUE(absl::SimpleAtoi(absl::StrReplaceAll(text, {{",", ""}}), &number)) << line;
    limits[cells[0]] = is_power ? int64_t{1} << number : number;
  }
  return limits;
}

std::unique_ptr<Bootstrap> Alone() { return std::move(ThreadBootstraps(1).value()[0]); }

absl::StatusOr<Communicator> OneRank(const CommunicatorOptions& options = {}) {
  return Communicator::Create(*Alone(), options);
}

template <class Field>
Try PlanWith(Field MoeOptions::* field, MoeLayout layout = MoeLayout::kToken) {
  return [=](int64_t value) -> absl::Status {
    MoeOptions options{.num_experts = 64,
                       .top_k = 1,
                       .max_tokens = 1,
                       .hidden = 1,
                       .dtype = DType::kFloat32,
                       .layout = layout};
    options.*field = static_cast<Field>(value);
    MORI_ASSIGN_OR_RETURN(Communicator comm, OneRank());
    return MoePlan::Create(comm, options).status();
  };
}

// The two buffers are made up and overlap. The count is checked first, so a refusal for the overlap
// means that the count has passed.
absl::Status GatherBytes(int64_t bytes) {
  MORI_ASSIGN_OR_RETURN(Communicator comm, OneRank());
  MORI_ASSIGN_OR_RETURN(Collectives collectives, Collectives::Create(comm));
  char* const nowhere = reinterpret_cast<char*>(4096);
  const absl::Status status =
      collectives.AllGather(nowhere, nowhere + 1, bytes, DType::kFloat8E4M3);
  return Refused(status, "overlap") ? absl::OkStatus() : status;
}

absl::Status Notify(int64_t bytes) {
  MORI_ASSIGN_OR_RETURN(const Agent agent, Agent::Create("one"));
  MORI_ASSIGN_OR_RETURN(const Agent other, Agent::Create("other"));
  MORI_RETURN_IF_ERROR(agent.Connect(other.address()).status());
  return agent.Notify("other", std::string(bytes, 'x'));
}

std::map<std::string, Try> Tries() {
  const auto text = [](int64_t bytes) { return std::string(bytes, 'x'); };
  return {
      {"Ranks", [](int n) { return ThreadBootstraps(n).status(); }},
      {"A timeout, in days",
       [](int64_t n) { return OneRank({.timeout = absl::Hours(24 * n)}).status(); }},
      {"Connections to each rank on another node",
       [](int n) { return OneRank({.connections = n}).status(); }},
      {"Bytes of a node's id", [=](int64_t n) { return OneRank({.node_id = text(n)}).status(); }},
      {"Bytes of a token",
       [=](int64_t n) { return Agent::Create("a", {.token = text(n)}).status(); }},
      {"Bytes that a rank gives its bootstrap",
       [=](int64_t n) { return Alone()->AllGather(text(n), absl::Seconds(60)).status(); }},
      {"Bytes of one symmetric allocation",
       [](int64_t n) { return OneRank()->Allocate(n).status(); }},
      {"Bytes of a collective, for each rank", GatherBytes},
      {"MoE `num_experts`", PlanWith(&MoeOptions::num_experts)},
      {"MoE `ranks × local_experts`, in the expert layout",
       PlanWith(&MoeOptions::local_experts, MoeLayout::kExpert)},
      {"MoE `top_k`", PlanWith(&MoeOptions::top_k)},
      {"MoE `max_tokens`", PlanWith(&MoeOptions::max_tokens)},
      {"MoE `max_received`, or without it the worst case", PlanWith(&MoeOptions::max_received)},
      {"MoE `hidden`", PlanWith(&MoeOptions::hidden)},
      {"MoE `scale_bytes`", PlanWith(&MoeOptions::scale_bytes)},
      {"MoE `alignment`", PlanWith(&MoeOptions::alignment, MoeLayout::kExpert)},
      {"MoE `slots`", PlanWith(&MoeOptions::slots)},
      {"Bytes of an agent's name", [=](int64_t n) { return Agent::Create(text(n)).status(); }},
      {"Bytes of an agent's region",
       [](int64_t n) { return Agent::Create("a")->Allocate(n).status(); }},
      {"Bytes of a notification", Notify},
      {"A queue's depth", [](int n) {
         return QueueContext::WithoutNic().CreateEndpoint({.send_depth = n}).status();
       }}};
}

TEST(LimitsTest, EachIsTakenAndTheNextValueIsRefused) {
  const rlimit cap{rlim_t{4} << 30, rlim_t{4} << 30};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &cap), 0);
  const std::map<std::string, int64_t> limits = RefusalsInTable();
  const std::map<std::string, Try> tries = Tries();
  ASSERT_EQ(limits.size(), tries.size());
  for (const auto& [what, limit] : limits) {
    SCOPED_TRACE(what);
    ASSERT_TRUE(tries.contains(what));
    EXPECT_TRUE(
        Refused(tries.at(what)(limit + 1), limit == 365 ? "a year" : absl::StrCat(" ", limit)));
    const absl::Status at_limit = tries.at(what)(limit);
    EXPECT_TRUE(at_limit.ok() || absl::IsResourceExhausted(at_limit)) << at_limit;
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  EXPECT_LT(usage.ru_maxrss, 256 << 10) << "KiB";
}

}  // namespace
}  // namespace mori::testing
