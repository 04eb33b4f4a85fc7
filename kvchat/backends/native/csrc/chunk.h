// The blocks that go through the softmax together, and what attention over every kind of cache shares.
#pragma once

#include "head_cache.h"
#include "tile.h"

namespace kvchat {
namespace {

struct Chunk {
  const Block* blocks;
  int count;
  unsigned seen[kBlocksPerChunk];            // the slots that any row sees. What the others hold must change nothing
  const uint8_t* tiles[kBlocksPerChunk];     // past the last block, its tile again
  const uint8_t* upcoming[kBlocksPerChunk];  // the next chunk's tiles

  // Is called for each cache line's worth of this chunk that is read. The next chunk is fetched as one linear stream
  // for each tile, since that sets off the processor's own prefetcher, which keeps more lines in flight.
  INLINE void prefetch(size_t bytes_read) const {
    fetch(upcoming[bytes_read / 64 % kBlocksPerChunk] + bytes_read / kBlocksPerChunk);
  }

  template <int Bytes>
  INLINE void prefetch(size_t bytes_read) const {
    UNROLL for (int at = 0; at < Bytes; at += 64) prefetch(bytes_read + at);
  }
};

// What a task works on. All but the cache have a row for each head of each query.
struct Workspace {
  HeadCache cache;
  int head_dim;
  int rows;
  Rows q;        // scaled, and padded with zeros
  Rows scores;   // of one chunk, and then its weights
  Rows partial;  // as in Attention
  void* rounded;  // room for the weights, and then the queries, as integers

  template <class AnySpan>
  INLINE AnySpan* weights() const { return (AnySpan*)rounded; }

  // Each row's span from this dim on.
  template <class AnySpan>
  INLINE AnySpan* queries(int first_dim) const { return weights<AnySpan>() + (1 + first_dim / kSpan) * rows; }

  // They follow the 16-bit queries, since a task may need both.
  INLINE ByteSpan* byte_queries(int first_dim) const {
    const int spans = (cache.padded_dim + kSpan - 1) / kSpan;
    return (ByteSpan*)(queries<Span>(0) + spans * rows) + first_dim / kSpan * rows;
  }
};

}  // namespace
}  // namespace kvchat
