// `mori info`: the devices, why any is unavailable, and what is wrong with the settings.
#pragma once

#include <string>

namespace mori::cli {

std::string DescribeMachine();

}  // namespace mori::cli
