// Which variants of the kernels this processor can run, and whether they are right on it.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace kvchat {

struct Variant {
  const Kernels& kernels;
  bool runs_here;
};

// The fastest comes first, and the portable one last.
const std::vector<Variant>& built_variants();

// Runs every kernel of both on the same small inputs. Names the first whose results differ; empty if none does.
std::string find_difference(const Kernels& tested, const Kernels& trusted);

}  // namespace kvchat
