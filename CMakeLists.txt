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
set(sources bindings operations pass pool program sample schedule_attention schedule_experts schedule_product
            self_check variants)
list(TRANSFORM sources REPLACE ".+" "${csrc}/\\0.cpp")
nanobind_add_module(_core NOMINSIZE NOSTRIP ${sources})
target_link_libraries(_core PRIVATE Threads::Threads)

# One kernel source, compiled once for each variant. The choice is made at run time.
include(CheckCXXCompilerFlag)
function(add_variant name)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_compiler_flag("" can_build_${name})
  if(NOT can_build_${name})
    message(WARNING "This compiler is too old for the ${name} kernels; building without them.")
    return()
  endif()
  add_library(kernels_${name} OBJECT ${csrc}/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE KVCHAT_VARIANT=${name} KVCHAT_VARIANT_${name})
  target_compile_options(kernels_${name} PRIVATE -O3 -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(_core PRIVATE kernels_${name})
  target_compile_definitions(_core PRIVATE KVCHAT_HAS_${name})
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_variant(avx2 ${avx2})
  add_variant(avx_vnni ${avx2} -mavxvnni)
  add_variant(avx512 ${avx512})
  add_variant(avx512_vnni ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_variant(neon -march=armv8.2-a+dotprod)
endif()

# mypy reads the source tree, so that is where the module's types go.
if(NOT SKBUILD_STATE STREQUAL "wheel")
  nanobind_add_stub(_core_stub MODULE _core DEPENDS _core PYTHON_PATH $<TARGET_FILE_DIR:_core>
                    OUTPUT ${PROJECT_SOURCE_DIR}/kvchat/backends/native/_core.pyi)
endif()

install(TARGETS _core LIBRARY DESTINATION kvchat/backends/native)
