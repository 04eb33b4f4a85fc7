// Takes the place of the compiler's header, so that the NEON variant runs on any processor, through SIMDe.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/arm/neon/cvt.h>
#include <simde/arm/neon/dot.h>
#include <simde/arm/neon/dup_n.h>
#include <simde/arm/neon/fma.h>
#include <simde/arm/neon/get_high.h>
#include <simde/arm/neon/get_low.h>
#include <simde/arm/neon/maxnm.h>
#include <simde/arm/neon/mlal_lane.h>
#include <simde/arm/neon/qtbl.h>
