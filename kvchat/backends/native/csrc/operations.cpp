// The operations of base.py. Each checks its shapes and records a step; the last function binds them.
// A step captures weights by value, which keeps them alive, and activations as Values, which frees their buffers.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "holding.h"

namespace kvchat {
namespace {

using Weights = Holding<Vector>;
using Parts = std::vector<Holding<Matrix>>;

// Of a spec in config.py.
template <class T>
T field(nb::handle spec, const char* name) { return nb::cast<T>(spec.attr(name)); }

Activation embed(Program& program, const Parts& parts) {
  const Holding<Matrix> table = parts.at(0);
  program.check([=](const Pass& pass) { require(pass.top_token < table.outputs, "a token id is out of range"); });
  return program.by_row(table.inputs, false, [=, &program](const Pass& pass, int row, float* out) {
    program.kernels.unpack_row(table, pass.tokens[row], out);
  });
}

Activation looked_up(Program& program, int start, int stop) {
  require(0 <= start && start < stop, "there are no such columns");
  program.check([=](const Pass& pass) { require(size_t(stop) <= pass.looked_up.stride, "the pass lacks a table's rows"); });
  return program.by_row(stop - start, false, [=](const Pass& pass, int row, float* out) {
    std::copy_n(row_of(pass.looked_up, row) + start, stop - start, out);
  });
}

Activation angles(Program& program, Weights frequencies, float amplitude) {
  return program.by_row(2 * frequencies.size, false, [=](const Pass& pass, int row, float* out) {
    for (int i = 0; i < frequencies.size; i++) {
      const float angle = float(pass.positions[row]) * frequencies.data[i];
      out[i] = frequencies.data[i] == 0 ? 1 : std::cos(angle) * amplitude;
      out[frequencies.size + i] = std::sin(angle) * amplitude;
    }
  });
}

Activation add_norm(Program& program, const Activation& x, Weights weight, float eps, const Activation* residual) {
  require(weight.size == x.width, "a norm's weight does not fit its input");
  require(!residual || (residual->width == x.width && residual->outputs_only == x.outputs_only),
          "a residual does not fit the norm");
  const Value in = program.own(x);
  const auto added = program.own(residual);
  return program.by_row(x.width, x.outputs_only, [=, &program](const Pass&, int row, float* out) {
    program.kernels.norm(in.row(row), weight.data, eps, in.width, out);
    if (added) std::transform(out, out + in.width, added->row(row), out, std::plus());
  });
}

Activation norm(Program& program, const Activation& x, Weights weight, float eps) {
  return add_norm(program, x, weight, eps, nullptr);
}

Activation scale(Program& program, const Activation& x, std::tuple<float, float, int> gain) {  // Gain in config.py
  require(std::get<int>(gain) > 0, "a gain needs a period");
  return program.by_row(x.width, x.outputs_only, [gain, in = program.own(x)](const Pass& pass, int row, float* out) {
    const auto [factor, growth, period] = gain;
    const int64_t position = pass.positions[in.outputs_only ? pass.outputs[row] : row];
    const float by = factor * (1 + growth * std::log1p(float(std::max<int64_t>(position, 0) / period)));
    for (int i = 0; i < in.width; i++) out[i] = in.row(row)[i] * by;
  });
}

Activation cap(Program& program, const Activation& x, float limit) {
  return program.by_row(x.width, x.outputs_only, [=, &program, in = program.own(x)](const Pass&, int row, float* out) {
    program.kernels.cap(in.row(row), limit, in.width, out);
  });
}

Activation product(Program& program, const Activation& x, const Parts& parts, const Activation* residual,
                   std::optional<Gate> gate) {
  const Linear linear({parts.begin(), parts.end()}, gate, program.threads());
  require(linear.inputs == x.width, "a matrix does not fit its input");
  require(!residual || (residual->width == linear.outputs && residual->outputs_only == x.outputs_only),
          "a residual does not fit the product");
  program.has_quantized_weights |= !linear.roundings.empty();
  const Value in = program.own(x);
  const auto added = program.own(residual);
  return program.record(linear.outputs, x.outputs_only, [=, &program, kept = parts](const Pass& pass, Value out) {
    program.multiply({{&linear, 0, in.count(pass)}}, in.rows(), {}, added ? added->rows() : Rows{}, out.rows());
  });
}

Activation linear(Program& program, const Activation& x, const Parts& parts, const Activation* residual) {
  return product(program, x, parts, residual, std::nullopt);
}

Gate gate_named(const std::string& activation) {
  if (activation == "clamped") return {Epilogue::clamped, Epilogue::multiply_clamped};
  require(activation == "silu" || activation == "gelu", "there is no such activation");
  return {activation == "gelu" ? Epilogue::gelu : Epilogue::silu, Epilogue::multiply};
}

Activation gated_linear(Program& program, const Activation& x, const Parts& parts, const std::string& activation) {
  return product(program, x, parts, nullptr, gate_named(activation));
}

Activation gate(Program& program, const Activation& x, const Activation& gates, const std::string& activation) {
  const bool is_gelu = activation == "gelu";
  require(is_gelu || activation == "sigmoid", "there is no such gate");
  require((gates.width == x.width || gates.width == 1) && gates.outputs_only == x.outputs_only,
          "the gates do not fit their input");
  const Value in = program.own(x), scores = program.own(gates);
  return program.by_row(x.width, x.outputs_only, [=, &program](const Pass&, int row, float* out) {
    if (scores.width == 1) std::fill_n(out, in.width, *scores.row(row));
    program.kernels.gate(in.row(row), scores.width == 1 ? out : scores.row(row), is_gelu, in.width, out);
  });
}

using ExpertWeights = std::tuple<Parts, Parts, std::optional<Weights>, std::optional<Weights>>;

Activation experts(Program& program, const Activation& x, const Activation& routed, ExpertWeights weights,
                   nb::handle spec, const Activation* residual) {
  const auto& [gate_up, down, bias, scales] = weights;
  const int count = field<int>(spec, "experts");
  const Gate gate = gate_named(field<std::string>(spec, "activation"));
  Experts all{{}, {}, field<int>(spec, "chosen"), field<bool>(spec, "renormalises"), field<bool>(spec, "sigmoid"),
              bias ? bias->data : nullptr, scales ? scales->data : nullptr, field<float>(spec, "scale")};
  require((!bias || (all.sigmoid && bias->size == count)) && (!scales || scales->size == count),
          "a bias or the scales do not fit the router");
  require(routed.width == count && routed.outputs_only == x.outputs_only && gate_up.size() == 2 * down.size() &&
              down.size() == size_t(count),
          "the experts do not fit their router");
  require(all.chosen > 0 && all.chosen <= count, "too few or too many experts are chosen");
  require(!residual || (residual->width == x.width && residual->outputs_only == x.outputs_only),
          "a residual does not fit the experts");
  for (int expert = 0; expert < count; expert++) {
    // Tasks are cut as for one thread, since a thread takes whole experts where there are enough.
    Linear& first = all.gate_up.emplace_back(Linear({gate_up[expert], gate_up[count + expert]}, gate, 1));
    const Linear& last = all.down.emplace_back(Linear({down[expert]}, std::nullopt, 1));
    const int size = all.gate_up[0].outputs;
    require(first.inputs == x.width && first.outputs == size && last.inputs == size && last.outputs == x.width,
            "an expert does not fit its input");
    first.is_like_first = first.rounds_like(all.gate_up[0]);
    program.has_quantized_weights |= !first.roundings.empty();
  }
  const Value in = program.own(x);
  const Value scores = program.own(routed);
  const auto added = program.own(residual);
  const auto mix = [=, &program, kept = weights](const Pass& pass, Value out) {
    program.mix(all, in.count(pass), in.rows(), scores.rows(), added ? added->rows() : Rows{}, out.rows());
  };
  return program.record(x.width, x.outputs_only, mix);
}

using StatePlace = std::pair<size_t, size_t>;

Recurrence recurrence(Program& program, const Activation& x, const Weights& taps, nb::handle spec, StatePlace place) {
  const Recurrence layer{taps.data, field<int>(spec, "kernel"), field<int>(spec, "channels"), place.first, place.second};
  require(!x.outputs_only, "a recurrent layer needs every token");
  require(layer.kernel > 1 && layer.kernel <= kMaxKernel && taps.size == layer.kernel * layer.channels,
          "a convolution does not fit its weights");
  const size_t state_end = place.first + field<size_t>(spec, "state_size");
  const size_t inputs_end = place.second + field<size_t>(spec, "input_size");
  program.check([=](const Pass& pass) {
    require(state_end <= pass.states.rows.stride && inputs_end <= pass.states.journal.stride,
            "the pass has no state for a layer");
  });
  return layer;
}

Activation short_convolution(Program& program, const Activation& bcx, Weights taps, nb::handle spec, StatePlace place) {
  const Recurrence layer = recurrence(program, bcx, taps, spec, place);
  const int width = layer.channels;
  require(bcx.width == 3 * width, "a convolution does not fit its input");
  const Value in = program.own(bcx);
  const Activation product = program.by_row(width, false, [=](const Pass&, int row, float* out) {
    std::transform(in.row(row), in.row(row) + width, in.row(row) + 2 * width, out, std::multiplies());
  });
  return program.record(width, false, [=, &program, bx = program.own(product), kept = taps](const Pass& pass, Value out) {
    program.convolve(pass, layer, bx.rows(), {in.row(0) + width, in.stride}, out.rows());
  });
}

Activation delta_net(Program& program, const Activation& projected, std::tuple<Weights, Weights, Weights, Weights> weights,
                     nb::handle spec, StatePlace place, float eps) {
  const auto& [taps, rates, biases, norm] = weights;
  const DeltaNet net{recurrence(program, projected, taps, spec, place), field<int>(spec, "key_heads"),
                     field<int>(spec, "value_heads"), field<int>(spec, "key_dim"), field<int>(spec, "value_dim"),
                     field<bool>(spec, "tiles_heads"), rates.data, biases.data, norm.data, eps};
  const int width = net.value_heads * net.value_dim;
  require(rates.size == net.value_heads && biases.size == rates.size && norm.size == net.value_dim &&
              net.key_heads > 0 && net.key_dim > 0 && net.value_heads % net.key_heads == 0,
          "a delta net does not fit its weights");
  require(projected.width == net.channels + 2 * net.value_heads + width, "a delta net does not fit its input");
  const Value in = program.own(projected);
  return program.record(width, false, [=, &program, kept = weights](const Pass& pass, Value out) {
    program.delta_net(pass, net, in.rows(), out.rows());
  });
}

Activation rotate_and_store(Program& program, const Activation& qkv, const Activation* angles, int layer,
                            std::vector<Weights> norms, float eps) {
  const Place place = program.place_of(layer);
  const int dim = place.cache.head_dim;
  const int kv_width = place.cache.heads * dim;
  const int q_width = qkv.width - 2 * kv_width;
  require(!qkv.outputs_only && q_width > 0 && q_width % kv_width == 0,
          "queries, keys and values do not fit the cache");
  require(!angles || (!angles->outputs_only && angles->width == dim), "the angles do not fit the heads");
  for (const Weights& norm : norms) require(norm.size == dim && norms.size() > 1, "a norm does not fit the heads");
  const Value in = program.own(qkv);
  const auto turn = program.own(angles);
  Activation result = program.by_row(qkv.width, false, [=, &program](const Pass& pass, int row, float* out) {
    const Kernels& kernels = program.kernels;
    const int64_t* slots = pass.groups[place.group].slots.data() + row;
    const size_t head_stride = place.cache.is_pool() ? pass.tokens.size() : 0;
    for (int at = 0; at < q_width + kv_width; at += dim) {
      const bool is_query = at < q_width;
      float* head = out + at;
      if (!norms.empty()) kernels.norm(in.row(row) + at, norms[!is_query].data, eps, dim, head);
      else memcpy(head, in.row(row) + at, dim * sizeof(float));
      if (turn) kernels.rotate(head, turn->row(row), dim);
      if (is_query) continue;
      const int index = (at - q_width) / dim;
      const int64_t slot = slots[(place.layer * place.cache.heads + index) * head_stride];
      const float* value = in.row(row) + at + kv_width;
      if (norms.size() > 2) {
        kernels.norm(value, norms[2].data, eps, dim, head + kv_width);
        value = head + kv_width;
      }
      if (slot >= 0) kernels.store(place.cache.head(place.layer, index), slot, head, value, dim);
    }
  });
  result.width = q_width;  // the keys and values were prepared beside the queries
  return result;
}

Activation rotate(Program& program, const Activation& q, const Activation& angles, Weights norm, float eps) {
  require(angles.outputs_only == q.outputs_only && angles.width == norm.size && q.width % norm.size == 0,
          "the angles or the norm do not fit the heads");
  const Value in = program.own(q), turn = program.own(angles);
  return program.by_row(q.width, q.outputs_only, [=, &program](const Pass&, int row, float* out) {
    for (int at = 0; at < in.width; at += norm.size) {
      program.kernels.norm(in.row(row) + at, norm.data, eps, norm.size, out + at);
      program.kernels.rotate(out + at, turn.row(row), norm.size);
    }
  });
}

Activation attention(Program& program, const Activation& q, int layer, std::optional<Weights> sinks, bool partly) {
  const Place place = program.place_of(layer);
  const Value in = program.own(q);
  const int heads = q.width / place.cache.head_dim;
  const int last_head = place.cache.is_pool() ? place.cache.heads - 1 : kEveryHead;
  require(q.width % (place.cache.heads * place.cache.head_dim) == 0, "the queries do not fit the cache");
  require(!sinks || sinks->size == heads, "the sinks do not fit the heads");
  program.check([=](const Pass& pass) {
    require(!in.outputs_only || std::is_sorted(pass.outputs.begin(), pass.outputs.end()), "the outputs are out of order");
    const auto& views = pass.groups[place.group].views;
    require(size_t(place.view) < views.size(), "there is no such view");
    require(queries_covered(views[place.view]) == int(pass.tokens.size()), "a view leaves out some tokens");
    for (const Segment& segment : views[place.view])
      require(segment.mask_heads == 1 || segment.mask_heads == heads, "a mask does not fit the heads");
    require(views[place.view].empty() || views[place.view].back().head == last_head, "a view does not fit the heads");
    const Observed& observed = pass.groups[place.group].observed;
    require(observed.rows.empty() || (size_t(place.layer) < observed.layers && observed.width == size_t(in.width)),
            "the observed queries do not fit their array");
  });
  return program.record(q.width + (partly ? heads : 0), q.outputs_only, [=, &program](const Pass& pass, Value out) {
    const GroupPass& group = pass.groups[place.group];
    const auto& rows = group.observed.rows;
    for (size_t i = 0; i < rows.size() && !in.outputs_only; i++)
      std::copy_n(in.row(rows[i]), in.width, group.observed.out + (place.layer * rows.size() + i) * in.width);
    program.attention(pass, place, in, sinks ? sinks->data : nullptr, out);
  });
}

Activation attend(Program& program, const Activation& q, int layer, std::optional<Weights> sinks) {
  return attention(program, q, layer, sinks, false);
}

Activation attend_outputs(Program& program, const Activation& q, int layer) {
  require(q.outputs_only, "the outputs are not selected");
  return attention(program, q, layer, std::nullopt, false);
}

Activation attend_partly(Program& program, const Activation& q, int layer) {
  return attention(program, q, layer, std::nullopt, true);
}

Activation select_outputs(Program& program, const Activation& x) {
  require(!x.outputs_only, "the outputs are already selected");
  return program.record(x.width, true, [in = program.own(x)](const Pass& pass, Value out) {
    for (int row = 0; row < out.count(pass); row++) std::copy_n(in.row(pass.outputs[row]), in.width, out.row(row));
  });
}

}  // namespace

void bind_operations(nb::class_<Program>& program) {
  using namespace nb::literals;
  program.def("embed", embed, "table"_a);
  program.def("looked_up", looked_up, "start"_a, "stop"_a);
  program.def("angles", angles, "frequencies"_a, "amplitude"_a);
  program.def("norm", norm, "x"_a, "weight"_a, "eps"_a);
  program.def("add_norm", add_norm, "x"_a, "weight"_a, "eps"_a, "residual"_a);
  program.def("scale", scale, "x"_a, "gain"_a);
  program.def("cap", cap, "x"_a, "limit"_a);
  program.def("linear", linear, "x"_a, "matrix"_a, "residual"_a = nb::none());
  program.def("project_out", linear, "x"_a, "matrix"_a, "residual"_a = nb::none());
  program.def("gated_linear", gated_linear, "x"_a, "matrix"_a, "activation"_a = "silu");
  program.def("experts", experts, "x"_a, "scores"_a, "weights"_a, "spec"_a, "residual"_a = nb::none());
  program.def("gate", gate, "x"_a, "gates"_a, "activation"_a = "sigmoid");
  program.def("short_convolution", short_convolution, "bcx"_a, "taps"_a, "spec"_a, "place"_a);
  program.def("delta_net", delta_net, "projected"_a, "weights"_a, "spec"_a, "place"_a, "eps"_a);
  program.def("rotate_and_store", rotate_and_store, "qkv"_a, "angles"_a.none(), "layer"_a, "norms"_a, "eps"_a);
  program.def("rotate", rotate, "q"_a, "angles"_a, "norm"_a, "eps"_a);
  program.def("attend", attend, "q"_a, "layer"_a, "sinks"_a = nb::none());
  program.def("attend_outputs", attend_outputs, "q"_a, "layer"_a);
  program.def("attend_partly", attend_partly, "q"_a, "layer"_a);
  program.def("select_outputs", select_outputs, "x"_a);
}

}  // namespace kvchat
