# Builds the example and its peer. `run` calls it in the directory for their files, below the library's.
here := $(dir $(lastword $(MAKEFILE_LIST)))
VPATH = $(here) $(here)../../benches/serve

CXXFLAGS = -std=c++17 -O1 -Wall -Wextra -pthread -MMD -MP -I$(here) -I$(here)../../include
LDLIBS = -pthread $(shell pkg-config --libs openblas)
shared = weights.o clients.o model.o kernels.o

all: serve serve_tbb

serve: serve.o $(shared)
	$(CXX) $^ ../libdistworker.so.0 -Wl,-rpath,'$$ORIGIN/..' $(LDLIBS) -o $@

serve_tbb: tbb.o $(shared)
	$(CXX) $^ -ltbb $(LDLIBS) -o $@

kernels.o: CXXFLAGS += -O3 $(shell pkg-config --cflags openblas)

-include *.d
