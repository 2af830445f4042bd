// The arguments of the prefill kernels.
#pragma once

#include "attention_warp.cuh"

constexpr int kTileRows = 64;

// role is kCausal or another of its kind. Only kShared uses sharers and partials, and only it leaves dst alone.
// Only biased_prefill reads bias. The others are as for attend_plain.
struct TileAttention {
  void* dst;
  int64_t dst_stride;
  int dst_type;
  const void* qkv;
  int64_t qkv_stride;
  int qkv_type;
  const uint16_t* cache;
  const Tile* tiles;
  const int* page_table;
  int kv_heads, group, skew;
  float scale, soft_cap;
  const float* sinks;
  int window;
  const uint32_t* chosen;
  int64_t chosen_stride;
  int role;
  float value_scale;
  int heads;
  const Sharer* sharers;
  float* partials;
  const float* bias;
  int64_t bias_stride;
  int bias_reach;
};
