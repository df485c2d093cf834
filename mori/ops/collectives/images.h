// The GPU code of the collectives, built from kernels.cu and internode/kernels.cu.
#pragma once

#include "mori/kernels/images.h"

namespace mori::collectives {

extern const KernelImages kImages;
extern const KernelImages kInternodeImages;

}  // namespace mori::collectives
