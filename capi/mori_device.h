// SHMEM and queues in your own CUDA, HIP or CPU code, with handles from the C interface. It needs
// C++20, and no library but libmori.
#pragma once

#include <mori.h>

#include "mori/kernels/primitives.h"  // IWYU pragma: export
#include "mori/queue/device.h"        // IWYU pragma: export
#include "mori/shmem/device.h"        // IWYU pragma: export

namespace mori {

static_assert(kLayoutVersion == MORI_LAYOUT_VERSION);
static_assert(sizeof(ShmemContext) == MORI_SHMEM_CONTEXT_BYTES);
static_assert(sizeof(SymmetricPtr<void>) == MORI_SYMMETRIC_PTR_BYTES);
static_assert(sizeof(QueueView) == MORI_QUEUE_VIEW_BYTES);
static_assert(sizeof(QueueAddress) == sizeof(mori_queue_address));

// The functions in this file are for the host. Kernels take their results by value, and no result
// keeps its handle alive.
inline mori_status GetContext(mori_shmem* shmem, ShmemContext* context) {
  return mori_shmem_get_context(shmem, kLayoutVersion, {context, sizeof(*context)});
}

template <class T>
mori_status GetPointer(mori_place place, SymmetricPtr<T>* pointer) {
  return mori_symmetric_get_pointer(place, kLayoutVersion, {pointer, sizeof(*pointer)});
}

inline mori_status GetView(mori_queue_endpoint* endpoint, QueueView* view) {
  return mori_queue_endpoint_get_view(endpoint, kLayoutVersion, {view, sizeof(*view)});
}

inline QueueAddress AddressOf(mori_queue_address address) { return {address.address, address.key}; }

}  // namespace mori
