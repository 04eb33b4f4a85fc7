cmake_minimum_required(VERSION 3.18...3.31)
project(kvchat LANGUAGES NONE)

# The kernels are optional: without them kvchat runs on its torch back end, and says so.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC OR NOT Python_Development.Module_FOUND)
  message(WARNING "The native kernels need GCC or Clang and Python's headers; building without them.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

set(csrc kvchat/backends/native/csrc)
nanobind_add_module(_core NOMINSIZE NOSTRIP
  ${csrc}/bindings.cpp ${csrc}/pass.cpp ${csrc}/pool.cpp ${csrc}/program.cpp ${csrc}/schedule_attention.cpp)
target_link_libraries(_core PRIVATE Threads::Threads)

# One kernel source, compiled once for each instruction set. The choice is made at run time.
function(add_kernels name)
  add_library(kernels_${name} OBJECT ${csrc}/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE KVCHAT_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE -O3 -Wall -Wextra ${ARGN})
  target_link_libraries(_core PRIVATE kernels_${name})
  target_compile_definitions(_core PRIVATE KVCHAT_HAS_${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _core LIBRARY DESTINATION kvchat/backends/native)
