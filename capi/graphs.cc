// Graphs, which know the communicators of their calls so that a launch can be interrupted.
#include "capi/graphs.h"

#include <map>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "capi/handles.h"
#include "mori/comm/state.h"

namespace {

struct Uses {
  std::set<std::shared_ptr<mori::CommunicatorState>> communicators;
  std::map<std::weak_ptr<const void>, const char*, std::owner_less<>> handles;  // with their kinds
};

thread_local Uses* capturing = nullptr;

}  // namespace

struct mori_graph {
  mori::Graph graph;
  Uses uses;
  mori::capi::Turn turn;
  mori::Origin origin = {};
};

void mori::capi::AddToCapturingGraph(const std::shared_ptr<CommunicatorState>& communicator) {
  if (capturing != nullptr) capturing->communicators.insert(communicator);
}

void mori::capi::GraphTie::TieCapturingGraph(const char* kind) const {
  if (capturing != nullptr) capturing->handles.emplace(alive_, kind);
}

mori_status mori_graph_capture(mori_device* device, void* stream, mori_enqueue enqueue, void* user,
                               mori_graph** graph) {
  mori_status enqueued = MORI_OK;
  const mori_status status = mori::capi::Call([&] {
    MORI_REQUIRE(device);
    MORI_REQUIRE(enqueue);
    MORI_REQUIRE(graph);
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    Uses used;
    absl::StatusOr<mori::Graph> captured = device->device.Capture(stream, [&] {
      const absl::Cleanup end = [outer = std::exchange(capturing, &used)] { capturing = outer; };
      enqueued = enqueue(user);
      return enqueued == MORI_OK ? absl::OkStatus() : absl::CancelledError();
    });
    // Success here keeps the message of the call that failed in `enqueue`.
    if (enqueued != MORI_OK) return absl::OkStatus();
    if (!captured.ok()) return captured.status();
    *graph = new mori_graph{*std::move(captured), std::move(used)};
    return absl::OkStatus();
  });
  return enqueued != MORI_OK ? enqueued : status;
}

mori_status mori_graph_launch(mori_graph* graph, void* stream) {
  bool interrupted = false;
  const auto end_waits = [&] {
    interrupted = true;
    for (const auto& communicator : graph->uses.communicators) communicator->Abort();
  };
  return mori::capi::CallInterruptibly(end_waits, [&] {
    MORI_REQUIRE(graph);
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    for (const auto& [alive, kind] : graph->uses.handles) {
      if (!alive.expired()) continue;
      return absl::FailedPreconditionError(
          absl::StrCat("the graph has calls on a ", kind, " that has been destroyed"));
    }
    MORI_RETURN_IF_ERROR(graph->turn.Take("the graph", [&] { return graph->graph(stream); }));
    return interrupted ? absl::CancelledError() : absl::OkStatus();
  });
}

mori_status mori_graph_destroy(mori_graph* graph) { return mori::capi::Destroy(graph); }
