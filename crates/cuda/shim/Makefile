# `all` builds the stand-ins into OUT. `checks` also compiles the kernels for every card, and the comparison with CuTe.
# `scripts/cuda-toolchain checks` installs what both need.
ROOT := ../../..
OUT ?= $(ROOT)/target/cuda-shim
KERNELS ?= ../kernels
CUDA := $(ROOT)/.venv/cuda/nvidia/cu13
CUTLASS := $(ROOT)/.venv/cuda-checks/cutlass_library/source
$(shell mkdir -p $(OUT))

# Kernels read the same bytes through several types. A misaligned access traps, as it does on a card.
FLAGS := -std=c++20 -O2 -fPIC -fno-semantic-interposition -fno-strict-aliasing -ffp-contract=off -fcf-protection=none \
	-Wall -Wextra -Werror -Wno-unknown-pragmas -I. -I$(KERNELS) -I$(CUDA)/include
ifeq ($(shell uname -m),x86_64)
FLAGS += -march=x86-64-v3
endif
CHECKS := -fsanitize=alignment -fsanitize-undefined-trap-on-error

SOURCES := $(filter-out all,$(basename $(notdir $(wildcard $(KERNELS)/*.cu)))) simt twin driver
HEADERS := $(wildcard *.h $(KERNELS)/*.cuh)

.DELETE_ON_ERROR:
all: $(OUT)/libcuda.so $(OUT)/libnccl.so.2
checks: all $(OUT)/kernels.fatbin $(OUT)/cute_check

# A register that spills is an error.
$(OUT)/kernels.fatbin: $(wildcard $(KERNELS)/*) ../compile-kernels
	TOKENMILL_CUDA_ARCHS= ../compile-kernels $@ -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error

$(OUT)/%.o: $(KERNELS)/%.cu $(HEADERS)
	$(CXX) $(FLAGS) $(CHECKS) -x c++ -c $< -o $@

$(OUT)/%.o: %.cpp $(wildcard *.h) $(KERNELS)/ptx.cuh
	$(CXX) $(FLAGS) -O3 -c $< -o $@

$(OUT)/libcuda.so.1: $(SOURCES:%=$(OUT)/%.o)
	$(CXX) -shared -Wl,-Bsymbolic,-soname,libcuda.so.1,-z,nodelete $^ -o $@

# The loader tries this name first, and must not find a real driver by it.
$(OUT)/libcuda.so: $(OUT)/libcuda.so.1
	ln -sf libcuda.so.1 $@

$(OUT)/libnccl.so.2: $(OUT)/nccl.o $(OUT)/libcuda.so.1
	$(CXX) -shared $^ -o $@

$(OUT)/cute_check: cute_check.cpp fragments.h
	$(CXX) -std=c++17 -w -I$(CUTLASS)/include -I$(CUDA)/include -I$(CUDA)/include/cccl $< -o $@
