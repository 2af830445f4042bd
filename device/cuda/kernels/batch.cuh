// The staged batch and the KV cache, as kernels see them.
// Go fills these records through their twins in twins.go.
#pragma once

#include "types.cuh"

constexpr int kPage = 16;       // positions
constexpr int kIndexBlock = 4;  // is device.IndexBlock

// In every record, pages is where the sequence's pages start in the page table. Each cache group has
// a table of its own, in which they start at the same place. A page that has left the window is -1.

struct Row {
  int token;
  int picked;    // what a negative token stands for, once embed has looked it up
  int position;  // negative in a row that only pads the batch
  int end;       // the position after the last that it attends to without a window
  int pages;
};

struct Span {
  int row;
  int count;     // 0 in a span that only pads the batch
  int position;  // of its first row
  int from, to;  // see device.Slots
};

struct Draw {
  int row, position;
  uint32_t seed_low, seed_high;
  float temperature, top_p, min_p;
  int top_k, logprobs;
  float repetition, frequency, presence;
  int given, target;
  int pending;                        // whether the penalties have yet to count its row's token
  int adjustments, adjustment_count;  // where they start among the batch's, and how many they are
  int mask, mask_words;               // likewise, in words of 32 bits
};

// Is device.LogitAdjustment.
struct LogitAdjustment {
  int token, count;
  float bias;
};

// What the queries of a Tile are, and what they attend to.
enum {
  kCausal,         // consecutive rows of one sequence, each up to its own position
  kBidirectional,  // the same, each up to span_end or to the end of its window
  kGrouped,        // the heads of one row that read the same KV head
  kShared          // rows of several sequences, from position to span_end of a prefix that they share; row is their first Sharer
};

// The work of one block of the prefill kernel, for each head.
struct Tile {
  int row;
  int count;  // 0 in a tile that only pads the batch
  int position, span_end, pages;
  int index;  // among the tiles of its span, or of its shared prefix
};

// A decoding row that shares a prefix. That prefix's tiles leave their partial results in the slots from slot on.
struct Sharer {
  int row, slot;
};

// The positions from begin, a multiple of kPage, to end-1 that a decoding row attends to.
struct Piece {
  int row, pages;
  int begin, end;  // equal in a piece that only pads the batch
  int length;      // the end of the row's last piece
  int slot;        // of its partial result, or negative if it is the row's only piece
};

// The partial results that make up a row.
struct Merge {
  int row, slot;
  int count;  // 0 in a merge that only pads the batch
};

// A layer of the cache is [page][KV head][keys, values][kPage][dim], without the values if it is latent.
// This is the index of a head's first key in a page; its values start kPage*dim further on.
__device__ __forceinline__ int64_t page_start(int page, int kv_heads, int kv_head, int dim, bool latent) {
  return ((int64_t)page * kv_heads + kv_head) * ((latent ? 1 : 2) * kPage * dim);
}
