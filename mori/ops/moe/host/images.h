// The GPU code of a MoE plan, built from kernels.cu, traced_kernels.cu and internode/kernels.cu.
#pragma once

#include "mori/kernels/images.h"

namespace mori::moe {

extern const KernelImages kImages;
extern const KernelImages kTracedImages;
extern const KernelImages kInternodeImages;

}  // namespace mori::moe
