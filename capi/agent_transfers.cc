// Preparing and posting batches, and waiting for their transfers.
#include <vector>

#include "capi/agent.h"

using mori::Transfer;
using mori::capi::Call;
using mori::capi::CallAndWait;

struct mori_batch {
  mori::Batch batch;
  mori::Origin origin = {};
};

struct mori_transfer {
  Transfer transfer;
  mori::Origin origin = {};
};

namespace {

absl::StatusOr<std::span<const int64_t>> NumbersOf(const char* name, mori_const_buffer array) {
  MORI_ASSIGN_OR_RETURN(const int64_t count,
                        mori::capi::CountOf(name, array, sizeof(int64_t), "integers"));
  if (count > 0 && reinterpret_cast<uintptr_t>(array.data) % alignof(int64_t) != 0)
    return mori::InvalidArgument(name, " is not aligned to 8 bytes");
  return std::span(static_cast<const int64_t*>(array.data), count);
}

absl::StatusOr<mori::Pieces> PiecesOf(const mori_pieces& part) {
  MORI_REQUIRE(part.local);
  MORI_REQUIRE(part.remote);
  mori::Pieces own{.local = &part.local->region, .remote = &part.remote->region};
  MORI_ASSIGN_OR_RETURN(own.local_offsets, NumbersOf("local_offsets", part.local_offsets));
  MORI_ASSIGN_OR_RETURN(own.remote_offsets, NumbersOf("remote_offsets", part.remote_offsets));
  MORI_ASSIGN_OR_RETURN(own.sizes, NumbersOf("sizes", part.sizes));
  return own;
}

absl::StatusOr<mori::PostOptions> OptionsOf(const mori_post_options* given) {
  MORI_ASSIGN_OR_RETURN(const auto own, mori::capi::ReadOrDefaults("options", given));
  MORI_RETURN_IF_ERROR(
      mori::capi::CheckFlags(own.flags, MORI_POST_NOTIFY | MORI_POST_AFTER_STREAM));
  MORI_RETURN_IF_ERROR(mori::capi::CheckStream(own.stream));
  MORI_ASSIGN_OR_RETURN(const auto message, mori::capi::ViewOf("notification", own.notification));
  mori::PostOptions options;
  if (!message.empty() || (own.flags & MORI_POST_NOTIFY) != 0) options.notify.emplace(message);
  if (own.device != nullptr) {
    options.device = &own.device->device;
    if (options.device->info().kind == mori::DeviceKind::kCpu) return options;
  }
  if (own.stream != nullptr || (own.flags & MORI_POST_AFTER_STREAM) != 0)
    options.after_stream = own.stream;
  options.after_event = own.event;
  return options;
}

absl::StatusOr<std::vector<Transfer>> TransfersOf(mori_transfer* const* transfers, int64_t length) {
  MORI_RETURN_IF_ERROR(mori::capi::CheckArray("transfers", static_cast<const void*>(transfers),
                                              length, sizeof(void*)));
  std::vector<Transfer> all;
  all.reserve(length);
  for (int64_t i = 0; i < length; ++i) {
    if (transfers[i] == nullptr) return mori::InvalidArgument("transfer ", i, " is null");
    MORI_RETURN_IF_ERROR(transfers[i]->origin.Check("a transfer"));
    all.push_back(transfers[i]->transfer);
  }
  return all;
}

absl::Status WaitForAll(std::span<const Transfer> transfers, int64_t timeout_ms, int32_t* done) {
  MORI_REQUIRE(done);
  const absl::StatusOr<bool> ended = Transfer::WaitAll(transfers, absl::Milliseconds(timeout_ms));
  // The engine has one code for a cancel and an interrupt. A cancel is reported as an abort here,
  // and CallAndWait() recognizes an interrupt by itself.
  if (absl::IsCancelled(ended.status())) return absl::AbortedError(ended.status().message());
  if (ended.ok()) *done = *ended ? 1 : 0;
  return ended.status();
}

}  // namespace

mori_status mori_batch_prepare(mori_agent* agent, mori_direction direction,
                               const mori_pieces* parts, int64_t length, int64_t each,
                               mori_batch** batch) {
  return Call([&] {
    MORI_REQUIRE(agent);
    MORI_REQUIRE(batch);
    MORI_ASSIGN_OR_RETURN(const mori::Direction way,
                          mori::capi::ConstantOf("direction", direction, mori::Direction::kRead));
    MORI_RETURN_IF_ERROR(mori::capi::CheckArray("parts", parts, length, each));
    std::vector<mori::Pieces> all(length);
    for (int64_t i = 0; i < length; ++i) {
      mori_pieces part{};
      MORI_RETURN_IF_ERROR(
          mori::capi::CopyElementIn("a part", parts, i, each, &part, sizeof(part)));
      MORI_ASSIGN_OR_RETURN(all[i], PiecesOf(part));
    }
    MORI_ASSIGN_OR_RETURN(mori::Batch made, agent->agent.Prepare(way, all));
    *batch = new mori_batch{std::move(made)};
    return absl::OkStatus();
  });
}

mori_status mori_batch_get_info(mori_batch* batch, mori_batch_info* info) {
  return Call([&] {
    MORI_REQUIRE(batch);
    return mori::capi::Write(
        "info", {.bytes = batch->batch.bytes(), .pieces = batch->batch.pieces()}, info);
  });
}

mori_status mori_batch_destroy(mori_batch* batch) { return mori::capi::Destroy(batch); }

mori_status mori_batch_post(mori_batch* batch, const mori_post_options* options,
                            mori_transfer** transfer) {
  return Call([&] {
    MORI_REQUIRE(batch);
    MORI_REQUIRE(transfer);
    MORI_ASSIGN_OR_RETURN(const mori::PostOptions own, OptionsOf(options));
    MORI_ASSIGN_OR_RETURN(Transfer posted, batch->batch.Post(own));
    *transfer = new mori_transfer{std::move(posted)};
    return absl::OkStatus();
  });
}

mori_status mori_transfer_wait_all(mori_transfer* const* transfers, int64_t length,
                                   int64_t timeout_ms, int32_t* done) {
  return CallAndWait([&] {
    MORI_ASSIGN_OR_RETURN(const auto all, TransfersOf(transfers, length));
    return WaitForAll(all, timeout_ms, done);
  });
}

mori_status mori_transfer_wait(mori_transfer* transfer, int64_t timeout_ms, int32_t* done) {
  return CallAndWait([&] {
    MORI_REQUIRE(transfer);
    return WaitForAll({&transfer->transfer, 1}, timeout_ms, done);
  });
}

mori_status mori_transfer_wait_any(mori_transfer* const* transfers, int64_t length,
                                   int64_t timeout_ms, int64_t* index) {
  return CallAndWait([&] {
    MORI_REQUIRE(index);
    MORI_ASSIGN_OR_RETURN(const auto all, TransfersOf(transfers, length));
    MORI_ASSIGN_OR_RETURN(const auto found, Transfer::WaitAny(all, absl::Milliseconds(timeout_ms)));
    *index = found ? static_cast<int64_t>(*found) : -1;
    return absl::OkStatus();
  });
}

mori_status mori_transfer_cancel(mori_transfer* transfer) {
  return Call([&] {
    MORI_REQUIRE(transfer);
    transfer->transfer.Cancel();
    return absl::OkStatus();
  });
}

mori_status mori_transfer_destroy(mori_transfer* transfer) { return mori::capi::Destroy(transfer); }
