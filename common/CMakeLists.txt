add_library(common OBJECT buffers.cc local_attention_call.cc preconditions.cc self_referential_call.cc)
