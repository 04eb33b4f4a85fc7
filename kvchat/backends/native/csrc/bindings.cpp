// The Python face of the kernels. Memory belongs to Python; its size is checked here.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cfloat>

#include "holding.h"
#include "interleave.h"
#include "sample.h"
#include "variants.h"

using namespace kvchat;
using namespace nb::literals;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Indices = Array<const int64_t, 1>;
using Bytes = Array<const uint8_t, 2>;
using Floats = Array<const float, 1>;

std::vector<std::pair<std::string, bool>> list_variants() {
  std::vector<std::pair<std::string, bool>> listed;
  for (const Variant& variant : built_variants()) listed.emplace_back(variant.kernels.name, variant.runs_here);
  return listed;
}

const Kernels& variant_named(const std::string& name) {
  for (const Variant& variant : built_variants())
    if (variant.runs_here && name == variant.kernels.name) return variant.kernels;
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

void interleave_rows(Pool& pool, Bytes source, size_t element, Array<uint8_t, 2> out) {
  const size_t row_bytes = source.shape(1);
  require((element == 2 || element == 4) && row_bytes % element == 0, "a bad element size");
  require(out.shape(1) == row_bytes * kPanel && source.shape(0) <= out.shape(0) * kPanel,
          "the rows do not fit the panels");
  const std::vector<uint8_t> padding(row_bytes);
  std::vector<const uint8_t*> rows(out.shape(0) * kPanel, padding.data());
  for (size_t row = 0; row < source.shape(0); row++) rows[row] = source.data() + row * row_bytes;
  nb::gil_scoped_release release;
  if (element == 2) interleave<uint16_t>(pool, rows, row_bytes, out.data());
  else interleave<uint32_t>(pool, rows, row_bytes, out.data());
}

void mask_row(Floats scores, Array<const uint8_t, 1> bits, Array<float, 1> out) {
  require(scores.size() < INT32_MAX && out.size() == scores.size() && 8 * bits.size() >= scores.size(),
          "the mask does not fit the scores");
  mask(scores.data(), bits.data(), scores.size(), out.data());
}

std::pair<int, float> sample_row(const std::string& variant, Floats logits, Floats scores, float temperature,
                                 int64_t top_k, double top_p, double min_p, double draw) {
  require(logits.size() > 0 && logits.size() < INT32_MAX && scores.size() == logits.size(),
          "the scores do not fit the logits");
  require(temperature >= 0 && temperature <= FLT_MAX && top_p > 0 && min_p >= 0 && min_p <= 1,
          "a sampling option is out of range");
  const SamplingRule rule{temperature, top_k, top_p, min_p};
  const Choice choice = sample(variant_named(variant), logits.data(), scores.data(), logits.size(), rule, draw);
  return {choice.token, choice.logprob};
}

void make_vector(Holding<Vector>* self, Floats data) {
  require(data.size() > 0, "a vector is empty");
  new (self) Holding<Vector>{{data.data(), int(data.size())}, {nb::ndarray<nb::ro>(data)}};
}

void make_matrix(Holding<Matrix>* self, Format format, int outputs, int inputs, Bytes data, std::optional<Floats> bias,
                 int group, std::optional<Bytes> scales, std::optional<Bytes> zeros, std::optional<Floats> balance,
                 std::optional<Bytes> steps, std::optional<Bytes> offsets, std::optional<Bytes> offset_steps,
                 std::optional<Array<const uint8_t, 1>> levels, std::optional<Array<const uint16_t, 1>> grid,
                 float unit) {
  require(outputs > 0 && inputs > 0, "a matrix is empty");
  require(bool(scales) == is_quantized(format) && bool(zeros) == (format == Format::q4) &&
              (!balance || (is_quantized(format) && !is_blocks(format))) && (!steps || is_blocks(format)) &&
              (!offsets || may_have_offsets(format)) &&
              bool(offset_steps) == (steps && offsets && format != Format::linear2) &&
              bool(levels) == has_codebook(format) && bool(grid) == has_grid(format) && (steps || !grid),
          "a matrix's arrays do not fit its format");
  require(group >= kRun && kMaxGroup % group == 0, "a group is not 32, 64, 128 or 256 inputs");

  std::vector<nb::ndarray<nb::ro>> arrays;
  const auto plane = [&](const std::optional<Bytes>& array, size_t row_bytes) -> const uint8_t* {
    if (!array) return nullptr;
    require(array->shape(0) == size_t(divide_up(outputs, kPanel)) && array->shape(1) == row_bytes * kPanel,
            "packed weights do not fit their shape");
    arrays.emplace_back(*array);
    return array->data();
  };
  const auto list = [&](const auto& array, size_t size) -> decltype(array->data()) {
    if (!array) return nullptr;
    require(array->size() == size, "a bias, a balance or a codebook does not fit its matrix");
    arrays.emplace_back(*array);
    return array->data();
  };

  const size_t padded_inputs = round_up(inputs, kRun);
  const size_t groups = divide_up(inputs, group);
  const size_t step_count = padded_inputs / kRun * steps_per_run(format);
  const size_t row_bytes = row_bytes_of(format, inputs);
  const Matrix matrix{format,
                      outputs,
                      inputs,
                      plane(data, row_bytes),
                      row_bytes * kPanel,
                      list(bias, round_up(outputs, kPanel)),
                      group,
                      (const uint16_t*)plane(scales, 2 * groups),
                      plane(zeros, groups),
                      list(balance, padded_inputs),
                      (const int8_t*)plane(steps, step_count),
                      (const uint16_t*)plane(offsets, 2 * groups),
                      (const int8_t*)plane(offset_steps, step_count),
                      list(levels, 16),
                      list(grid, grid_points(format)),
                      unit};
  new (self) Holding<Matrix>{matrix, arrays};
}

void make_cache(Holding<Cache>* self, Array<uint8_t, 2> tiles, Format format, int layers, int heads, int head_dim,
                bool is_pool) {
  require(layers > 0 && heads > 0 && head_dim > 0 && tiles.shape(0) < INT32_MAX / kPanel, "a cache's shape is invalid");
  require(!is_blocks(format), "a cache cannot hold blocks");
  require(format != Format::q4 || head_dim <= kMaxRotatedDim, "the heads are too wide for a q4 cache");
  const size_t head_bytes = tile_bytes(format, padded_head_dim(format, head_dim));
  require(tiles.shape(1) >= head_bytes * (is_pool ? 1 : layers * heads), "a cache's memory does not fit its shape");
  const Cache cache{format, layers, heads, head_dim, int(tiles.shape(0)), tiles.data(), tiles.shape(1),
                    is_pool ? 0 : head_bytes};
  new (self) Holding<Cache>{cache, {nb::ndarray<nb::ro>(tiles)}};
}

Pass::Indices copied(const Indices& from) { return {from.data(), from.data() + from.size()}; }

void make_pass(Pass* self, Indices tokens, Indices positions, Indices outputs) {
  new (self) Pass(copied(tokens), copied(positions), copied(outputs));
}

void make_program(Program* self, Pool& pool, const std::string& variant, bool in_float32) {
  new (self) Program(pool, variant_named(variant), in_float32);
}

void place(Program& program, int number, const Holding<Cache>& cache, int group, int layer, int view) {
  program.place(number, {cache, group, layer, view});
}

void add_segment(Pass& pass, Indices keys, Array<const bool, 3> mask) {
  pass.add_segment(mask.shape(1), keys.data(), keys.size(), mask.data(), mask.shape(0), mask.shape(2));
}

void add_head_pages(Pass& pass, int page_size, Array<const int32_t, 3> table, Array<const int32_t, 2> lengths,
                    const std::vector<int>& counts, int window) {
  require(table.shape(0) == lengths.shape(0) && table.shape(1) == counts.size() && lengths.shape(1) == counts.size(),
          "a table does not fit its lengths");
  const HeadPages pages{page_size, int(table.shape(0)), int(table.shape(2)), table.data(), lengths.data()};
  pass.add_head_pages(pages, counts, window);
}

void set_states(Pass& pass, Array<float, 2> rows, Array<float, 3> journal, Array<const int32_t, 2> table) {
  require(journal.shape(1) == kJournal && table.shape(1) * sizeof(int32_t) == sizeof(StateSpan),
          "the journal or the spans have another shape than the kernels'");
  const States states{{rows.data(), rows.shape(1)}, {journal.data(), journal.shape(2)}, int(rows.shape(0)),
                      int(journal.shape(0))};
  const auto* spans = reinterpret_cast<const StateSpan*>(table.data());
  pass.set_states(states, {spans, spans + table.shape(0)});
}

void set_looked_up(Pass& pass, Array<float, 2> rows) {
  require(rows.shape(0) == pass.tokens.size(), "each token needs a row of the table");
  pass.looked_up = {rows.data(), rows.shape(1)};
}

void weigh(Pass& pass, Indices first_rows, Array<float, 3> out) {
  require(out.shape(0) * out.shape(1) == first_rows.size(), "the weighed rows do not fit their array");
  pass.weigh({copied(first_rows), out.data(), int(out.shape(2))});
}

void observe(Pass& pass, Indices rows, Array<float, 3> out) {
  require(out.shape(1) == rows.size(), "the observed queries do not fit their array");
  pass.observe({copied(rows), out.data(), out.shape(0), out.shape(2)});
}

// The array points into the program's own buffer, so Python must not keep it.
nb::object as_array(Value value, size_t rows) {
  using Floats2D = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
  static float none;  // an array needs an address even if it has no rows
  return Floats2D(rows ? value.row(0) : &none, {rows, size_t(value.width)}, nb::handle(), {int64_t(value.stride), 1})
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
  nb::set_leak_warnings(false);  // a daemon thread may still hold a model at exit
  m.attr("PANEL") = kPanel;
  m.def("variants", list_variants);
  m.def("find_difference",
        [](const std::string& name) { return find_difference(variant_named(name), portable_kernels); });
  m.def("mask", mask_row, "scores"_a, "bits"_a, "out"_a.noconvert());
  m.def("sample", sample_row);

  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32).value("f16", Format::f16).value("bf16", Format::bf16)
      .value("q8", Format::q8).value("q4", Format::q4)
      .value("linear2", Format::linear2).value("linear3", Format::linear3).value("linear4", Format::linear4)
      .value("linear5", Format::linear5).value("linear6", Format::linear6).value("linear8", Format::linear8)
      .value("iq4", Format::iq4).value("mxfp4", Format::mxfp4)
      .value("iq2_xxs", Format::iq2_xxs).value("iq2_xs", Format::iq2_xs).value("iq2_s", Format::iq2_s)
      .value("iq3_xxs", Format::iq3_xxs).value("iq3_s", Format::iq3_s);
  m.def("middle_level", middle_level);
  m.def("interleave", interleave_rows, "pool"_a, "rows"_a, "element"_a, "out"_a.noconvert());
  nb::class_<Pool>(m, "Pool").def(nb::init<int>());
  nb::class_<Activation>(m, "Activation").def_prop_ro("width", [](const Activation& x) { return x.width; });
  nb::class_<Holding<Vector>>(m, "Vector")
      .def("__init__", make_vector)
      .def("tolist", [](const Holding<Vector>& self) { return std::vector<float>(self.data, self.data + self.size); });
  nb::class_<Holding<Matrix>>(m, "Matrix")
      .def("__init__", make_matrix, "format"_a, "outputs"_a, "inputs"_a, "codes"_a, "bias"_a = nb::none(),
           "group"_a = kRun, "scales"_a = nb::none(), "zeros"_a = nb::none(), "balance"_a = nb::none(),
           "steps"_a = nb::none(), "offsets"_a = nb::none(), "offset_steps"_a = nb::none(),
           "levels"_a = nb::none(), "grid"_a = nb::none(), "unit"_a = 1.f);
  nb::class_<Holding<Cache>>(m, "Cache")
      .def("__init__", make_cache, "tiles"_a.noconvert(), "format"_a, "layers"_a, "heads"_a, "head_dim"_a,
           "is_pool"_a = false);
  nb::class_<Pass>(m, "Pass")
      .def("__init__", make_pass)
      .def("add_group", [](Pass& pass, Indices slots) { pass.add_group(copied(slots)); })
      .def("set_states", set_states, "rows"_a.noconvert(), "journal"_a.noconvert(), "spans"_a, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("set_looked_up", set_looked_up, "rows"_a.noconvert(), nb::keep_alive<1, 2>())
      .def("add_view", &Pass::add_view)
      .def("add_segment", add_segment)
      .def("add_head_pages", add_head_pages)
      .def("weigh", weigh, "first_rows"_a, "out"_a.noconvert(), nb::keep_alive<1, 3>())
      .def("observe", observe, "rows"_a, "out"_a.noconvert(), nb::keep_alive<1, 3>());

  nb::class_<Program> program(m, "Program");
  program.def("__init__", make_program, nb::keep_alive<1, 2>())
      .def("place", place, nb::keep_alive<1, 3>())
      .def("call_back", &Program::call_back)
      .def("run", run, "inputs"_a, "result"_a, "out"_a.noconvert(), "on_call"_a);
  bind_operations(program);
}
