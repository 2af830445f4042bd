# Builds the stand-in into $(OUT). scripts/standin-env calls it, and says what the variables hold.

INCLUDE := $(CUDA_ROOT)/targets/x86_64-linux/include
CPPFLAGS := -I. -I$(OUT) -isystem $(INCLUDE) -U_FORTIFY_SOURCE
CXXFLAGS := -std=c++17 -O2 -march=x86-64-v3 -fPIC -fno-strict-aliasing -fcf-protection=none \
	-fno-semantic-interposition -Wall -Wextra -Werror -Wno-deprecated-declarations
LINK = $(CXX) -shared -pthread -Wl,-Bsymbolic,-z,defs,-z,nodelete,-soname,$(@F) -o $@

objects = $(patsubst %.cc,$(OUT)/%.o,$(wildcard $(addsuffix /*.cc,$1)))

.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: libraries kernels tests

libraries: $(addprefix $(OUT)/,libcuda.so.1 libcublas.so.12 libnccl.so.2 libnvidia-ml.so.1)
kernels: $(OUT)/libstandin-kernels.so
tests: $(OUT)/cases $(OUT)/kernels.fatbin

$(OUT)/libcuda.so.1: $(call objects,driver simt) $(OUT)/missing-cuda.o
	$(LINK) $^ -ldl
$(OUT)/libcublas.so.12: $(OUT)/cublas/api.o $(OUT)/missing-cublas.o $(OUT)/libcublasLt.so.12 $(OUT)/libcuda.so.1
	$(LINK) $^
$(OUT)/libcublasLt.so.12: $(OUT)/cublas/lt.o $(OUT)/cublas/gemm.o $(OUT)/missing-cublasLt.o $(OUT)/libcuda.so.1
	$(LINK) $^
$(OUT)/libnccl.so.2: $(call objects,nccl) $(OUT)/missing-nccl.o $(OUT)/libcuda.so.1
	$(LINK) $^
$(OUT)/libnvidia-ml.so.1: $(call objects,nvml) $(OUT)/missing-nvml.o
	$(LINK) $^

$(OUT)/cublas/%.o $(OUT)/cublas.inc $(OUT)/cublasLt.inc: CPPFLAGS += -DCUBLASAPI=
$(OUT)/nccl/%.o $(OUT)/nccl.inc: CPPFLAGS += -isystem $(NCCL_ROOT)/include
$(OUT)/driver/errors.o: $(OUT)/errors.inc

$(OUT)/%.o: %.cc
	mkdir -p $(@D)
	$(CXX) $(CPPFLAGS) $(CXXFLAGS) -c $< -o $@

$(OUT)/missing-%.o: $(OUT)/%.inc
	$(CXX) $(CPPFLAGS) $(CXXFLAGS) -O0 -DFUNCTIONS='"$<"' -c common/missing.cc -o $@

# listed HEADER,PATTERN,MACRO writes MACRO(name) for each match in the preprocessed header.
listed = $(CXX) $(CPPFLAGS) -x c++ -E -P $1 -o $@.ii && tr '\n' ' ' <$@.ii | grep -oP '$2' | sort -u | sed 's/.*/$3(&)/' >$@
CALLED := \w+(?=\s*\x28)

$(OUT)/errors.inc:
	$(call listed,$(INCLUDE)/cuda.h,\bCUDA_(SUCCESS|ERROR_\w+),ERROR)
$(OUT)/cuda.inc:
	$(call listed,$(INCLUDE)/cuda.h,\bcu[A-Z]$(CALLED),FUNCTION)
$(OUT)/cublas.inc:
	$(call listed,$(INCLUDE)/cublas_api.h,\bcublas[A-Z]$(CALLED),FUNCTION)
$(OUT)/cublasLt.inc:
	$(call listed,-include $(INCLUDE)/cublasLt.h /dev/null,\bcublasLt[A-Z]$(CALLED),FUNCTION)
$(OUT)/nccl.inc:
	$(call listed,$(NCCL_ROOT)/include/nccl.h,\bnccl[A-Z]$(CALLED),FUNCTION)
$(OUT)/nvml.inc:
	$(call listed,$(INCLUDE)/nvml.h,\bnvml[A-Z]$(CALLED),FUNCTION)

REPORT_ACCESSES := -g1 -fsanitize=thread --param tsan-instrument-func-entry-exit=0

# kernel/ comes first, so that its ptx.cuh stands in for theirs.
$(OUT)/kernels.inc $(OUT)/libstandin-kernels.so: CPPFLAGS += -Ikernel -I$(KERNELS)
$(OUT)/kernels.inc:
	$(call listed,-include kernel/language.h $(KERNELS)/kernels.cu,noipa\x29\x29\s*(void\s+)?\K$(CALLED),STANDIN_KERNEL)
$(OUT)/libstandin-kernels.so: $(OUT)/kernels.inc
	$(CXX) $(CPPFLAGS) $(CXXFLAGS) -Wno-unknown-pragmas -fvisibility=hidden -fno-math-errno -ftrivial-auto-var-init=pattern \
		-fsanitize=alignment,bounds -fno-sanitize-recover $(if $(RACES),$(REPORT_ACCESSES)) -c kernel/library.cc -o $@.o
	$(LINK) $@.o $(LIBRARIES)/libcuda.so.1

$(OUT)/test/%.o: CPPFLAGS += -isystem $(NCCL_ROOT)/include
$(OUT)/test/%.o: CXXFLAGS += -O0
$(OUT)/cases: $(call objects,test)
	$(CXX) -pthread -o $@ $^ $(wildcard $(LIBRARIES)/lib*.so.*)
$(OUT)/kernels.fatbin:
	$(CUDA_ROOT)/bin/nvcc -std=c++17 -fatbin -arch=sm_90 -I../../device/cuda/kernels/ptx test/kernels/kernels.cu -o $@
