// What programs pass each other as bytes: descriptors, handles, and agents' first messages.
#include "mori/io/descriptor.h"
#include "mori/io/greeting.h"
#include "mori/queue/proxy/handle.h"
#include "mori/verbs/handle.h"
#include "mori/verbs/internal/address_map.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

using Seeds = std::vector<std::string>;

template <class T>
bool ReadAndWrite(const std::string& input) {
  const absl::StatusOr<T> read = T::Parse(input);
  if (!Accepted(read)) return false;
  const absl::StatusOr<T> again = T::Parse(read->Serialize());
  Require(again.ok() && again->Serialize() == read->Serialize(), "it is read as it is written");
  return true;
}

template <class T>
bool ReadMessage(const std::string& input) {
  return Accepted(T::Parse({input}));
}

bool ReadRegion(const std::string& input) {
  const auto map = verbs::AddressMap::Parse(input);
  if (!Accepted(map)) return false;
  const int64_t size = (*map)->size();
  for (const int64_t offset : {int64_t{0}, size / 3, size / 2, size - 1}) {
    if (size == 0) break;
    const verbs::MappedRange piece = (*map)->At(offset);
    Require(piece.bytes > 0 && piece.bytes <= size - offset, "a piece lies within its region");
  }
  return true;
}

Seeds Regions() {
  const verbs::KeyedRange block{8192 + 16, 8000, 4096, {7, 8}};
  return {verbs::AddressMap::Make({block}, {{0, 0, 8000}}, 1, {true}, nullptr).value()->Serialize(),
          verbs::AddressMap::Make({block}, {{0, 0, 10, 100}, {0, 4000, 20, 100}}, 9, {}, nullptr)
              .value()
              ->Serialize()};
}

const bool kAdded = AddFuzzTargets(
    {{"descriptor",
      {ReadAndWrite<io::Descriptor>,
       [] { return Seeds{io::Descriptor{{"::1", 9}, "id", {1, 2, "secret"}}.Serialize()}; }}},
     {"hello",
      {ReadMessage<io::Hello>,
       [] { return Seeds{io::Hello{{}, "nonce", {"name", "id"}}.Serialize().bytes}; }}},
     {"welcome",
      {ReadMessage<io::Welcome>,
       [] { return Seeds{io::Welcome{{}, {"name", "id"}, true, "a", "b"}.Serialize().bytes}; }}},
     {"rdma_handle",
      {ReadAndWrite<RdmaEndpointHandle>,
       [] { return Seeds{RdmaEndpointHandle{"name", 5, 6, 7, true, {RdmaGid{}}}.Serialize()}; }}},
     {"rdma_region", {ReadRegion, Regions}},
     {"queue_handle",
      {ReadAndWrite<queue::NetHandle>, [] {
         return Seeds{queue::NetHandle{"[::1]:9", "node", Transport::kTcp, "token"}.Serialize()};
       }}}});

}  // namespace
}  // namespace mori::testing
