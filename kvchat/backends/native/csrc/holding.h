// Weights and caches as Python passes them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "program.h"

namespace kvchat {

namespace nb = nanobind;

// A kernel argument, and the arrays that it points into. Any copy of it keeps them alive.
template <class T>
struct Holding : T {
  std::vector<nb::ndarray<nb::ro>> arrays;
};

void bind_operations(nb::class_<Program>& program);

}  // namespace kvchat
