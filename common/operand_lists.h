// Written by `python -m tools.operands`, from each kernel's operands.py in
// jax_attn/_kernels/. Those say what the arrays mean.
// clang-format off
#pragma once

#define JAX_ATTN_LOCAL_INPUTS(ARRAY) \
  ARRAY(void, query, kActivation, kRequired, "*queries heads head_dim") \
  ARRAY(void, key, kActivation, kRequired, "*keys kv_heads head_dim") \
  ARRAY(void, value, kActivation, kRequired, "*keys kv_heads value_dim") \
  ARRAY(void, global_query, kActivation, kOptional, "*queries heads head_dim") \
  ARRAY(void, global_key, kActivation, kOptional, "*keys kv_heads head_dim") \
  ARRAY(void, global_value, kActivation, kOptional, "*keys kv_heads value_dim") \
  ARRAY(void, additional_keys, kActivation, kOptional, "additional kv_heads head_dim") \
  ARRAY(void, additional_values, kActivation, kOptional, "additional kv_heads value_dim") \
  ARRAY(float, bias, kSum, kOptional, "heads *bias_shape") \
  ARRAY(float, sinks, kSum, kOptional, "heads") \
  ARRAY(float, dense_bias, kSum, kBroadcast, "heads *queries *keys") \
  ARRAY(void, cached_key, kCached, kOptional, "slots kv_heads head_dim") \
  ARRAY(void, cached_value, kCached, kOptional, "slots kv_heads value_dim")

#define JAX_ATTN_LOCAL_DATA(ARRAY) \
  ARRAY(Anchor, anchors, kInt32, kOptional, "3 4") \
  ARRAY(uint8_t, token_mask, kBool, kOptional, "*keys") \
  ARRAY(int32_t, segment_ids, kInt32, kOptional, "*keys") \
  ARRAY(uint8_t, global_mask, kBool, kOptional, "*keys") \
  ARRAY(uint8_t, additional_mask, kBool, kOptional, "additional") \
  ARRAY(uint32_t, dropout_seeds, kUint32, kOptional, "heads 2") \
  ARRAY(int32_t, dilations, kInt32, kOptional, "heads 3") \
  ARRAY(Range, segment_bounds, kInt32, kOptional, "*keys 2") \
  ARRAY(uint8_t, dense_mask, kBool, kBroadcast, "heads *query_blocks *key_blocks") \
  ARRAY(Range, key_ranges, kInt32, kOptional, "*queries 2") \
  ARRAY(Range, query_bounds, kInt32, kOptional, "*keys 2") \
  ARRAY(int32_t, query_homes, kInt32, kOptional, "*queries") \
  ARRAY(int32_t, key_homes, kInt32, kOptional, "*keys")

#define JAX_ATTN_LOCAL_RESULTS(ARRAY) \
  ARRAY(void, out, kActivation, kRequired, "*queries heads value_dim") \
  ARRAY(Normalizer, normalizers, kSum, kRequired, "*queries heads 2") \
  ARRAY(void, remainder, kActivation, kOptional, "*queries heads value_dim")

#define JAX_ATTN_LOCAL_SAVED(ARRAY) \
  ARRAY(void, out, kActivation, kRequired, "*queries heads value_dim") \
  ARRAY(Normalizer, normalizers, kSum, kRequired, "*queries heads 2") \
  ARRAY(void, remainder, kActivation, kOptional, "*queries heads value_dim")

#define JAX_ATTN_LOCAL_COTANGENTS(ARRAY) \
  ARRAY(void, out, kActivation, kRequired, "*queries heads value_dim") \
  ARRAY(float, lse, kSum, kOptional, "*queries heads")

#define JAX_ATTN_QK_INPUTS(ARRAY) \
  ARRAY(void, query, kActivation, kRequired, "*queries heads head_dim") \
  ARRAY(void, key, kActivation, kRequired, "*keys kv_heads head_dim")

#define JAX_ATTN_PRODUCT_DATA(ARRAY) \
  ARRAY(Anchor, anchors, kInt32, kOptional, "3 4") \
  ARRAY(uint8_t, token_mask, kBool, kOptional, "*keys") \
  ARRAY(int32_t, segment_ids, kInt32, kOptional, "*keys") \
  ARRAY(int32_t, dilations, kInt32, kOptional, "heads 3")

#define JAX_ATTN_QK_RESULTS(ARRAY) \
  ARRAY(float, scores, kSum, kRequired, "*queries heads slots")

#define JAX_ATTN_AV_INPUTS(ARRAY) \
  ARRAY(void, value, kActivation, kRequired, "*keys kv_heads head_dim") \
  ARRAY(float, weights, kSum, kRequired, "*queries heads slots")

#define JAX_ATTN_AV_RESULTS(ARRAY) \
  ARRAY(void, out, kActivation, kRequired, "*queries heads head_dim")

#define JAX_ATTN_AVT_INPUTS(ARRAY) \
  ARRAY(void, query, kActivation, kRequired, "*queries heads head_dim") \
  ARRAY(float, weights, kSum, kRequired, "*queries heads slots") \
  ARRAY(void, outline, kActivation, kRequired, "*keys kv_heads 0")

#define JAX_ATTN_AVT_RESULTS(ARRAY) \
  ARRAY(void, out, kActivation, kRequired, "*keys kv_heads head_dim")

#define JAX_ATTN_SELF_REFERENTIAL_INPUTS(ARRAY) \
  ARRAY(void, x, kActivation, kRequired, "length heads dim") \
  ARRAY(float, weights, kSum, kRequired, "heads dim columns") \
  ARRAY(float, state, kSum, kOptional, "heads dim columns")

#define JAX_ATTN_SELF_REFERENTIAL_DATA(ARRAY) \
  ARRAY(uint8_t, token_mask, kBool, kOptional, "length") \
  ARRAY(uint8_t, reset, kBool, kOptional, "length")

#define JAX_ATTN_SELF_REFERENTIAL_RESULTS(ARRAY) \
  ARRAY(void, y, kActivation, kRequired, "length heads output_dim") \
  ARRAY(float, final_state, kSum, kRequired, "heads dim columns") \
  ARRAY(float, residuals, kSum, kOptional, "heads length residual_width")

#define JAX_ATTN_SELF_REFERENTIAL_SAVED(ARRAY) \
  ARRAY(float, final_state, kSum, kRequired, "heads dim columns") \
  ARRAY(float, residuals, kSum, kOptional, "heads length residual_width")

#define JAX_ATTN_SELF_REFERENTIAL_COTANGENTS(ARRAY) \
  ARRAY(void, y, kActivation, kRequired, "length heads output_dim") \
  ARRAY(float, final_state, kSum, kOptional, "heads dim columns")
