// This file's debugging information has the layout of every type that users compile in.
#include <mori_device.h>

namespace mori {

ShmemContext described_context;
SymmetricPtr<void> described_pointer;
ChannelControl described_control;  // a context points to it through an untyped region
DeviceOpRing described_ops;        // a context reaches it through a word

}  // namespace mori
