// The Python face of the kernels. Memory belongs to Python; its size is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "interleave.h"
#include "program.h"

#if defined(KVCHAT_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvchat;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Indices = Array<const int64_t, 1>;
using Bytes = Array<const uint8_t, 2>;

// A kernel argument, and the arrays that it points into.
template <class T>
struct Holding : T {
  std::vector<nb::ndarray<nb::ro>> arrays;
};

// The fastest comes first.
std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(KVCHAT_HAS_avx2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&avx2_kernels);
#endif
#if defined(KVCHAT_HAS_neon) && defined(__APPLE__)
  usable.push_back(&neon_kernels);
#elif defined(KVCHAT_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon_kernels);
#endif
  usable.push_back(&portable_kernels);
  return usable;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : usable_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

// A gated panel takes half of its rows from each of the two parts.
void interleave_parts(Pool& pool, const std::vector<Bytes>& parts, size_t element, bool gated, Array<uint8_t, 2> out) {
  const size_t row_bytes = out.shape(1) / kPanel, half = kPanel / 2;
  require((element == 1 || element == 2 || element == 4) && out.shape(1) % (kPanel * element) == 0, "a bad element size");
  require(!gated || (parts.size() == 2 && parts[0].shape(0) == parts[1].shape(0)), "a gated matrix has two equal parts");
  const std::vector<uint8_t> padding(row_bytes);
  std::vector<const uint8_t*> rows(out.shape(0) * kPanel, padding.data());
  for (size_t part = 0, next = 0; part < parts.size(); part++)
    for (size_t row = 0; row < parts[part].shape(0); row++) {
      const size_t at = gated ? row / half * kPanel + part * half + row % half : next++;
      require(parts[part].shape(1) == row_bytes && at < rows.size(), "the rows do not fit the panels");
      rows[at] = parts[part].data() + row * row_bytes;
    }
  nb::gil_scoped_release release;
  (element == 1 ? interleave<uint8_t> : element == 2 ? interleave<uint16_t> : interleave<uint32_t>)(pool, rows, row_bytes, out.data());
}

void make_vector(Holding<Vector>* self, Array<const float, 1> data) {
  require(data.size() > 0, "a vector is empty");
  new (self) Holding<Vector>{{data.data(), int(data.size())}, {nb::ndarray<nb::ro>(data)}};
}

void make_matrix(Holding<Matrix>* self, Bytes panels, Format format, int outputs, int inputs, std::optional<Bytes> bias,
                 std::optional<Bytes> scales, std::optional<Bytes> zeros) {
  const bool q8 = format == Format::q8, q4 = format == Format::q4;
  require(outputs > 0 && inputs > 0 && bool(scales) == (q8 || q4) && bool(zeros) == q4, "a matrix is incomplete");
  std::vector<nb::ndarray<nb::ro>> arrays;
  const auto checked = [&](const std::optional<Bytes>& plane, size_t row_bytes) -> const uint8_t* {
    if (!plane) return nullptr;
    require(plane->shape(0) == size_t(divide_up(outputs, kPanel)) && plane->shape(1) == row_bytes * kPanel,
            "packed weights do not fit their shape");
    arrays.emplace_back(*plane);
    return plane->data();
  };
  const size_t groups = divide_up(inputs, kGroup), floats = size_t(inputs) * (format == Format::f32 ? 4 : 2);
  const Matrix matrix{format, outputs, inputs,
                      checked(panels, q8 ? groups * kGroup : q4 ? groups * kGroup / 2 : floats), panels.shape(1),
                      (const float*)checked(bias, 4), (const uint16_t*)checked(scales, 2 * groups), checked(zeros, groups)};
  new (self) Holding<Matrix>{matrix, arrays};
}

void make_cache(Holding<Cache>* self, Array<uint8_t, 2> tiles, Format format, int layers, int heads, int head_dim) {
  require(format != Format::q4 && layers > 0 && heads > 0 && head_dim > 0 && tiles.shape(0) < INT32_MAX / kPanel, "a cache's shape is invalid");
  const size_t head_bytes = tile_bytes(format, round_up(head_dim, kPanel));
  require(tiles.shape(1) >= head_bytes * layers * heads, "a cache's memory does not fit its shape");
  new (self) Holding<Cache>{{format, layers, heads, head_dim, int(tiles.shape(0)), tiles.data(), tiles.shape(1), head_bytes},
                            {nb::ndarray<nb::ro>(tiles)}};
}

void make_pass(Pass* self, Indices tokens, Indices positions, Indices slots, Indices outputs, int views) {
  const auto copy = [](const Indices& from) { return Pass::Indices(from.data(), from.data() + from.size()); };
  new (self) Pass(copy(tokens), copy(positions), copy(slots), copy(outputs), views);
}

void add_segment(Pass& pass, int view, Indices keys, Array<const bool, 3> mask) {
  pass.add_segment(view, mask.shape(1), keys.data(), keys.size(), mask.data(), mask.shape(0), mask.shape(2));
}

// No copy, so it must not be kept.
nb::object as_array(Value value, size_t rows) {
  using View = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
  static float none;  // an array needs an address even if it has no rows
  return View(rows ? value.row(0) : &none, {rows, size_t(value.width)}, nb::handle(), {int64_t(value.stride), 1})
      .cast(nb::rv_policy::reference);
}

void run(Program& program, const Pass& pass, const Activation& result, Array<float, 2> out, nb::handle on_call) {
  require(out.shape(0) == size_t(result.count(pass)) && out.shape(1) == size_t(result.width),
          "the output does not fit the result");
  bool finished;
  {
    nb::gil_scoped_release release;
    finished = program.run(pass, result, out.data(), [] {
      nb::gil_scoped_acquire acquire;
      return PyErr_CheckSignals() != 0;
    }, [&](int number, int rows, Value in, Value to) {
      nb::gil_scoped_acquire acquire;
      on_call(number, as_array(in, rows), as_array(to, rows));
    });
  }
  if (!finished) throw nb::python_error();
}

}  // namespace

NB_MODULE(_core, m) {
  using HeldVector = const Holding<Vector>&;
  using HeldMatrix = const Holding<Matrix>&;
  using HeldCache = const Holding<Cache>&;
  using X = const Activation&;

  nb::set_leak_warnings(false);  // a daemon thread may still hold a model at exit
  m.attr("PANEL") = kPanel;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32).value("f16", Format::f16).value("bf16", Format::bf16)
      .value("q8", Format::q8).value("q4", Format::q4);
  m.def("interleave", interleave_parts, "pool"_a, "parts"_a, "element"_a, "gated"_a, "out"_a.noconvert());
  nb::class_<Pool>(m, "Pool").def(nb::init<int>());
  nb::class_<Activation>(m, "Activation").def_prop_ro("width", [](X x) { return x.width; })
      .def_prop_ro("picked", [](X x) { return x.picked; });
  nb::class_<Holding<Vector>>(m, "Vector").def("__init__", make_vector);
  nb::class_<Holding<Matrix>>(m, "Matrix")
      .def("__init__", make_matrix, "panels"_a, "format"_a, "outputs"_a, "inputs"_a, "bias"_a.none(),
           "scales"_a.none(), "zeros"_a.none());
  nb::class_<Holding<Cache>>(m, "Cache")
      .def("__init__", make_cache, "tiles"_a.noconvert(), "format"_a, "layers"_a, "heads"_a, "head_dim"_a);
  nb::class_<Pass>(m, "Pass").def("__init__", make_pass).def("add_segment", add_segment);

  nb::class_<Program>(m, "Program")
      .def("__init__", [](Program* self, Pool& pool, const std::string& isa) { new (self) Program(pool, kernels_named(isa)); },
           nb::keep_alive<1, 2>())
      .def("embed", [](Program& p, HeldMatrix table) { return p.embed(table); }, nb::keep_alive<1, 2>())
      .def("angles", [](Program& p, HeldVector frequencies, float scale) { return p.angles(frequencies, scale); },
           nb::keep_alive<1, 2>())
      .def("norm", [](Program& p, X x, HeldVector weight, float eps) { return p.norm(x, weight, eps); },
           nb::keep_alive<1, 3>())
      .def("linear",
           [](Program& p, X x, HeldMatrix weights, const Activation* residual, bool gated, bool refined) {
             return p.linear(x, weights, residual, gated, refined);
           },
           "x"_a, "weights"_a, "residual"_a.none(), "gated"_a, "refined"_a = false, nb::keep_alive<1, 3>())
      .def("rotate_and_store",
           [](Program& p, X qkv, const Activation* angles, HeldCache cache, int layer, const Holding<Vector>* q_norm,
              const Holding<Vector>* k_norm, float eps) {
             const auto maybe = [](const Vector* v) { return v ? std::optional(*v) : std::nullopt; };
             return p.rotate_and_store(qkv, angles, cache, layer, maybe(q_norm), maybe(k_norm), eps);
           },
           "qkv"_a, "angles"_a.none(), "cache"_a, "layer"_a, "q_norm"_a.none(), "k_norm"_a.none(), "eps"_a,
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>())
      .def("attend",
           [](Program& p, X q, HeldCache cache, int layer, int view, bool partly) { return p.attend(q, cache, layer, view, partly); },
           "q"_a, "cache"_a, "layer"_a, "view"_a, "partly"_a = false, nb::keep_alive<1, 3>())
      .def("call", &Program::call)
      .def("pick", &Program::pick)
      .def("run", run, "inputs"_a, "result"_a, "out"_a.noconvert(), "on_call"_a.none() = nb::none());
}
