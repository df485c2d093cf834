// The GPU code of a MoE plan, built from kernels.cu.
#pragma once

#include "mori/kernels/images.h"

namespace mori::moe {

extern const KernelImages kImages;

}  // namespace mori::moe
