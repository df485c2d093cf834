// Batches and their transfers. The lists that these calls take are not the user's, so they stay as
// they are while the GIL is released.
#include <nanobind/stl/optional.h>

#include <deque>
#include <vector>

#include "bindings/python/native/agent.h"
#include "bindings/python/native/arrays.h"
#include "bindings/python/native/module.h"

namespace mori::python {
namespace {

using Batch = Handle<mori_batch>;
using Transfer = Handle<mori_transfer>;

Batch Prepare(const Agent& agent, mori_direction direction, const nb::list& parts) {
  std::deque<Array> arrays;
  const auto read = [&](const char* name, nb::handle numbers) {
    return arrays.emplace_back(name, numbers, DLDevice{kDLCPU, 0}).input();
  };
  std::vector<mori_pieces> all;
  all.reserve(parts.size());
  for (const nb::handle part : parts) {
    all.push_back(mori_pieces{.local = nb::cast<const LocalRegion&>(part[0]).raw(),
                              .remote = nb::cast<const RemoteRegion&>(part[1]).owned->raw,
                              .local_offsets = read("local_offsets", part[2]),
                              .remote_offsets = read("remote_offsets", part[3]),
                              .sizes = read("sizes", part[4])});
  }
  return Make("the batch", mori_batch_destroy, [&](mori_batch** made) {
    return mori_batch_prepare(agent.owned->raw, direction, all.data(), std::ssize(all),
                              sizeof(mori_pieces), made);
  });
}

nb::tuple InfoOf(const Batch& batch) {
  mori_batch_info info{.struct_size = sizeof(info)};
  Check(mori_batch_get_info(batch.Use()->raw, &info));
  return nb::make_tuple(info.bytes, info.pieces);
}

Transfer Post(const Batch& batch, const std::optional<nb::bytes>& notification,
              const std::optional<nb::str>& device, std::optional<uintptr_t> stream,
              uintptr_t event) {
  mori_post_options options{.struct_size = sizeof(options), .event = StreamOf(event)};
  if (notification) {
    options.flags |= MORI_POST_NOTIFY;
    options.notification = BufferOf(*notification);
  }
  if (stream) {
    options.flags |= MORI_POST_AFTER_STREAM;
    options.stream = StreamOf(*stream);
  }
  if (device) options.device = OpenDevice(device->c_str());
  return Make("the transfer", mori_transfer_destroy, [&](mori_transfer** made) {
    return mori_batch_post(batch.owned->raw, &options, made);
  });
}

std::vector<mori_transfer*> RawOf(const nb::list& transfers) {
  std::vector<mori_transfer*> all;
  all.reserve(transfers.size());
  for (const nb::handle each : transfers) all.push_back(nb::cast<const Transfer&>(each).owned->raw);
  return all;
}

// Tells for each transfer whether it has ended, in any way. It releases the GIL only once.
nb::list Ended(const nb::list& transfers) {
  const std::vector<mori_transfer*> all = RawOf(transfers);
  std::vector<int64_t> indices(all.size());
  Run([&] {
    mori_status status = MORI_OK;
    for (size_t i = 0; i < all.size() && status == MORI_OK; ++i)
      status = mori_transfer_wait_any(&all[i], 1, 0, &indices[i]);
    return status;
  });
  nb::list ended;
  for (const int64_t index : indices) ended.append(index == 0);
  return ended;
}

template <class Result, auto kWait>
Result Wait(const nb::list& transfers, int64_t timeout_ms) {
  const std::vector<mori_transfer*> all = RawOf(transfers);
  Result result = 0;
  Run([&] { return kWait(all.data(), std::ssize(all), timeout_ms, &result); });
  return result;
}

bool WaitAll(const nb::list& transfers, int64_t timeout_ms) {
  return Wait<int32_t, mori_transfer_wait_all>(transfers, timeout_ms) != 0;
}

bool WaitOne(const Transfer& transfer, int64_t timeout_ms) {
  int32_t done = 0;
  Run([&] { return mori_transfer_wait(transfer.owned->raw, timeout_ms, &done); });
  return done != 0;
}

}  // namespace

void DefineTransfers(nb::module_& module) {
  nb::class_<Transfer>(module, "Transfer")
      .def_static("ended", Ended)
      .def_static("wait_all", WaitAll)
      .def_static("wait_any", Wait<int64_t, mori_transfer_wait_any>)
      .def("wait", WaitOne)
      .def("cancel", [](const Transfer& transfer) { transfer(mori_transfer_cancel); });
  nb::class_<Batch>(module, "Batch")
      .def_static("prepare", Prepare)
      .def("info", InfoOf)
      .def("post", Post, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg());
}

}  // namespace mori::python
