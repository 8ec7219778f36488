# Compiles cuda/ and common/, unchanged, against the shim. tools/emulator/build.py runs this from
# the project's root, and gives OUT and INCLUDES.
HERE := tools/emulator
KERNELS := $(shell find cuda $(HERE) -name '*.cu')
HOST := $(shell find cuda common $(HERE)/native -name '*.cc')
OBJECTS := $(patsubst %,$(OUT)/%.o,$(KERNELS) $(HOST))

FLAGS := -std=c++20 -fPIC -MMD -MP -Wall -Wextra -I$(HERE)/shim -I. $(INCLUDES) \
	-fno-strict-aliasing -ffp-contract=off -fno-semantic-interposition -fcf-protection=none \
	-DJAX_ATTN_JAXLIB_VERSION='"$(JAXLIB_VERSION)"' -DJAX_ATTN_CUDA_ARCHS='"the emulator"' \
	-DJAX_ATTN_FINGERPRINT='""' -DJAX_ATTN_HAS_WGMMA=1

$(OUT)/emulator.so: $(OBJECTS)
	$(CXX) -shared -Wl,-Bsymbolic -o $@.new $^ -ldl
	mv $@.new $@

# Flattening triples the time to compile, so of attention's instances only bfloat16's get it.
OTHER_TYPES := float16 tf32 tf32x3 wgmma_float16 small_float16 tangent_float16 tangent_float32 \
	halves_float16 halves_float32
$(OTHER_TYPES:%=$(OUT)/cuda/local/instances/%.cu.o): FLAGS += -DEMULATOR_KEEPS_CALLS

# Kernels stay visible so that a launch can find its name.
$(OUT)/%.cu.o: %.cu $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O1 -Wno-unknown-pragmas -fsanitize=thread \
		--param tsan-instrument-func-entry-exit=0 -x c++ -c $< -o $@

$(OUT)/%.cc.o: %.cc $(HERE)/Makefile
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(if $(filter %/module.cc %/handlers.cc,$<),-O0,-O3) -fvisibility=hidden -c $< -o $@

-include $(OBJECTS:.o=.d)
