// Cuts a recurrent layer into tasks. Each takes some channels, or one head, of one sequence through all its tokens.
#include "program.h"

namespace kvchat {
namespace {

constexpr int kChannelsPerTask = 256;

Stream stream_of(const Pass& pass, int sequence, const Recurrence& layer, Rows x) {
  const StateSpan& span = pass.spans[sequence];
  const Rows rows = pass.states.rows, journal = pass.states.journal;
  return {span,
          {row_of(x, span.start), x.stride},
          {row_of(journal, span.seat * kJournal) + layer.first_input, journal.stride},
          row_of(rows, span.source) + layer.first_state,
          row_of(rows, span.target) + layer.first_state,
          layer.taps,
          layer.kernel,
          layer.channels};
}

// Writes these columns of the inputs to the journal, and to the settled state if they are channels.
void keep(const Stream& s, int column, int width) {
  const StateSpan& span = s.span;
  for (int token = span.replayed; span.journals && token < span.replayed + span.tokens; token++)
    std::copy_n(inputs_of(s, token) + column, width, row_of(s.journal, (span.first + token) % kJournal) + column);
  for (int tap = 0; span.settled && column < s.channels && tap < s.kernel - 1; tap++)
    std::copy_n(inputs_of(s, span.settled + tap + 1 - s.kernel) + column, width, s.target + tap * s.channels + column);
}

}  // namespace

void Program::convolve(const Pass& pass, const Recurrence& layer, Rows x, Rows factors, Rows out) {
  const int parts = divide_up(layer.channels, kChannelsPerTask);
  parallel(pass.spans.size() * parts, [&](int task, int) {
    const Stream stream = stream_of(pass, task / parts, layer, x);
    const int column = task % parts * kChannelsPerTask;
    const int width = std::min(kChannelsPerTask, layer.channels - column);
    for (int token = 0; token < stream.span.tokens; token++) {
      float* result = row_of(out, stream.span.start + token) + column;
      kernels.convolve(stream, stream.span.replayed + token, column, width, result);
      std::transform(result, result + width, row_of(factors, stream.span.start + token) + column, result,
                     std::multiplies());
    }
    keep(stream, column, width);
  });
}

void Program::delta_net(const Pass& pass, const DeltaNet& net, Rows x, Rows out) {
  const int heads = net.value_heads;
  const int sharing = heads / net.key_heads;
  const int key_size = net.key_heads * net.key_dim;
  for (Buffer& scratch : scratch_) scratch.reserve(delta_scratch(net.key_dim, net.value_dim));
  parallel(pass.spans.size() * heads, [&](int task, int thread) {
    const Stream stream = stream_of(pass, task / heads, net, x);
    const int index = task % heads;
    const int query = (net.tiles_heads ? index % net.key_heads : index / sharing) * net.key_dim;
    const int own = index * net.value_dim;
    const DeltaHead head{net.key_dim, net.value_dim, query, key_size + query, 2 * key_size + own,
                         net.channels + index, net.channels + heads + index, net.channels + 2 * heads + own,
                         size_t(net.kernel - 1) * net.channels + size_t(own) * net.key_dim,
                         net.rates[index], net.biases[index], net.norm, net.eps,
                         {row_of(out, stream.span.start) + own, out.stride}};
    kernels.delta_rule(stream, head, scratch_[thread].data());
    keep(stream, head.value, net.value_dim);
    for (int column : {head.strength, head.decay}) keep(stream, column, 1);
    const bool is_first_with_its_keys = net.tiles_heads ? index < net.key_heads : index % sharing == 0;
    if (is_first_with_its_keys)
      for (int column : {head.query, head.key}) keep(stream, column, net.key_dim);
  });
}

}  // namespace kvchat
