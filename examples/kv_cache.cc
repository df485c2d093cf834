// A prefill process hands a request's paged KV cache to a decode process, which checks it.
//
// Decode sends its layers' descriptors and the pages that it has set aside. Prefill writes all the
// pages of all the layers in one batch, whose notification tells decode that they have come.
#include <algorithm>
#include <numeric>
#include <random>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/str_format.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/local_job.h"
#include "mori/device/device.h"
#include "mori/io/agent.h"

ABSL_FLAG(std::string, device, "cpu", "cpu, cuda or hip");
ABSL_FLAG(int, layers, 8, "Layers of the model");
ABSL_FLAG(int, pages, 100, "Pages that the request has in each layer");

namespace example {
namespace {

constexpr int64_t kPageBytes = 16 << 10;
constexpr int64_t kPageWords = kPageBytes / sizeof(uint32_t);
constexpr int kPoolPages = 256;  // the pages in each layer's pool
constexpr int64_t kLayerBytes = kPoolPages * kPageBytes;
constexpr absl::Duration kPatience = absl::Seconds(60);

// For each page of the request, its place in a layer's pool. All layers share it.
using BlockTable = std::vector<int64_t>;

// A pool that has served for a while has its free pages all over.
BlockTable TakePages(uint32_t seed) {
  BlockTable table(kPoolPages);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, std::mt19937(seed));
  table.resize(absl::GetFlag(FLAGS_pages));
  return table;
}

std::vector<int64_t> OffsetsOf(BlockTable table) {
  for (int64_t& page : table) page *= kPageBytes;
  return table;
}

// A layer's pool, with the request's keys and values in the table's pages and `rest` in the others.
std::vector<uint32_t> PoolWith(size_t layer, const BlockTable& table, uint32_t rest) {
  std::vector<uint32_t> pool(kPoolPages * kPageWords, rest);
  std::mt19937 random(layer);
  for (const int64_t page : table)
    std::generate_n(&pool[page * kPageWords], kPageWords, std::ref(random));
  return pool;
}

// A tensor that the server owns, and the region that lets transfers reach it.
struct Layer {
  mori::Memory memory;
  mori::LocalRegion region;
};

// Makes and registers every layer's pool. The table's pages hold the request, and all other pages
// hold `rest`.
absl::StatusOr<std::vector<Layer>> NewCache(const mori::Agent& agent, mori::Device& device,
                                            const BlockTable& table, uint32_t rest) {
  const size_t layers = absl::GetFlag(FLAGS_layers);
  std::vector<Layer> cache;
  cache.reserve(layers);
  for (size_t layer = 0; layer < layers; ++layer) {
    MORI_ASSIGN_OR_RETURN(mori::Memory memory, device.Allocate(kLayerBytes));
    const std::vector<uint32_t> pool = PoolWith(layer, table, rest);
    MORI_RETURN_IF_ERROR(device.Copy(memory.get(), pool.data(), kLayerBytes, nullptr));
    MORI_RETURN_IF_ERROR(device.Synchronize(nullptr));
    MORI_ASSIGN_OR_RETURN(mori::LocalRegion region,
                          agent.Register(memory.get(), kLayerBytes, {.device = &device}));
    cache.push_back({std::move(memory), std::move(region)});
  }
  return cache;
}

absl::StatusOr<std::string> NextMessage(const mori::Agent& agent) {
  MORI_ASSIGN_OR_RETURN(const std::vector<mori::Notification> all, agent.Notifications(kPatience));
  if (all.size() == 1) return all[0].message;
  return absl::UnavailableError(absl::StrCat(agent.name(), " got ", all.size(), " notifications"));
}

absl::Status Prefill(const mori::Agent& agent, mori::Device& device) {
  const BlockTable table = TakePages(1);
  MORI_ASSIGN_OR_RETURN(const std::vector<Layer> cache, NewCache(agent, device, table, 1));

  MORI_ASSIGN_OR_RETURN(const std::string request, NextMessage(agent));
  mori::WireReader reader(request);
  BlockTable their_table(table.size());
  for (int64_t& page : their_table) page = reader.Int();
  std::vector<mori::RemoteRegion> theirs;
  theirs.reserve(cache.size());
  while (theirs.size() < cache.size()) {
    MORI_ASSIGN_OR_RETURN(mori::RemoteRegion region, agent.Attach(reader.String()));
    theirs.push_back(std::move(region));
  }
  MORI_RETURN_IF_ERROR(reader.Finish("the request"));

  const std::vector<int64_t> from = OffsetsOf(table);
  const std::vector<int64_t> to = OffsetsOf(their_table);
  std::vector<mori::Pieces> parts(cache.size());
  for (size_t layer = 0; layer < cache.size(); ++layer)
    parts[layer] = {&cache[layer].region, &theirs[layer], from, to, {&kPageBytes, 1}};
  MORI_ASSIGN_OR_RETURN(const mori::Batch batch, agent.Prepare(mori::Direction::kWrite, parts));
  MORI_ASSIGN_OR_RETURN(const mori::LinkKind link, agent.LinkBetween(cache[0].region, theirs[0]));
  // While kernels are still filling the pages, `after_stream` would hold the transfer back until
  // they end.
  MORI_ASSIGN_OR_RETURN(const mori::Transfer transfer, batch.Post({.notify = "prefilled"}));
  MORI_ASSIGN_OR_RETURN(const bool done, transfer.Wait(kPatience));
  if (!done) return absl::DeadlineExceededError("the transfer has not ended");
  absl::PrintF("prefill wrote %d bytes, link %s\n", batch.bytes(), mori::LinkName(link));
  return agent.Close();
}

absl::Status Decode(const mori::Agent& agent, mori::Device& device, const std::string& address) {
  MORI_ASSIGN_OR_RETURN(const std::vector<Layer> cache, NewCache(agent, device, {}, 2));
  const BlockTable table = TakePages(2);

  mori::WireWriter request;
  for (const int64_t page : table) request.Int(page);
  for (const Layer& layer : cache) request.String(layer.region.Descriptor());
  MORI_ASSIGN_OR_RETURN(const std::string prefill, agent.Connect(address));
  MORI_RETURN_IF_ERROR(agent.Notify(prefill, request.Take()));
  MORI_ASSIGN_OR_RETURN(const std::string answer, NextMessage(agent));
  if (answer != "prefilled")
    return absl::DataLossError(absl::StrCat("prefill answered ", mori::Quoted(answer)));
  // From here nothing of prefill's lands, so the pages are safe to give to another request.
  MORI_RETURN_IF_ERROR(agent.Revoke(prefill));

  std::vector<uint32_t> pool(kPoolPages * kPageWords);
  for (size_t layer = 0; layer < cache.size(); ++layer) {
    MORI_RETURN_IF_ERROR(device.Copy(pool.data(), cache[layer].memory.get(), kLayerBytes, nullptr));
    MORI_RETURN_IF_ERROR(device.Synchronize(nullptr));
    if (pool != PoolWith(layer, table, 2))
      return absl::DataLossError(absl::StrCat("layer ", layer, " has the wrong bytes"));
  }
  absl::PrintF("OK: decode got %d pages in each of %d layers\n", table.size(), cache.size());
  return absl::OkStatus();
}

// Started by hand, the program starts itself twice: as prefill, and as decode.
absl::StatusOr<int> Run(const std::vector<std::string>& arguments) {
  MORI_RETURN_IF_ERROR(mori::CheckRange("layers", absl::GetFlag(FLAGS_layers), 1, 256));
  MORI_RETURN_IF_ERROR(mori::CheckRange("pages", absl::GetFlag(FLAGS_pages), 1, kPoolPages));
  MORI_ASSIGN_OR_RETURN(const std::optional<mori::JobSettings> job, mori::ReadJobSettings());
  MORI_ASSIGN_OR_RETURN(
      mori::Device * device,
      mori::Device::OpenForRank(absl::GetFlag(FLAGS_device), job ? job->local_rank : 0));
  if (!job) return mori::RunLocalJob(mori::ThisProgram(arguments), 2);
  if (job->size != 2) return mori::InvalidArgument("it takes 2 processes, not ", job->size);

  const bool prefills = job->rank == 0;
  MORI_ASSIGN_OR_RETURN(const mori::Agent agent,
                        mori::Agent::Create(prefills ? "prefill" : "decode"));
  // Real servers would get the address from their router. These two processes get it through their
  // launcher.
  MORI_ASSIGN_OR_RETURN(const auto bootstrap, mori::EnvironmentBootstrap());
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                        bootstrap->AllGather(agent.address(), kPatience));
  MORI_RETURN_IF_ERROR(prefills ? Prefill(agent, *device) : Decode(agent, *device, addresses[0]));
  return 0;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  absl::SetProgramUsageMessage(
      "A paged KV cache, from prefill to decode. [--device cpu|cuda|hip] [--layers N] [--pages N]");
  const std::vector<char*> others = absl::ParseCommandLine(argc, argv);
  const absl::StatusOr<int> code =
      others.size() > 1 ? mori::InvalidArgument("unexpected argument ", mori::Quoted(others[1]))
                        : example::Run(arguments);
  if (!code.ok()) absl::FPrintF(stderr, "kv_cache: %s\n", code.status().message());
  return code.value_or(1);
}
