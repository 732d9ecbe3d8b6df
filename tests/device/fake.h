/* What a fake runtime shows a test, as its symbol `fake`. */
#pragma once

#include <stdint.h>

struct Fake {
  /* The names of the calls so far, each followed by a space. */
  char calls[4096];
  /* The call that fails once, with `code`; NULL for none. */
  const char *refused;
  uint32_t code;
  /* Or the number of the call, from 1, that does. */
  int countdown;
  /* Allocations, streams, contexts and binaries. */
  int live;
  uint64_t malloc_bytes;
  uint32_t malloc_type, malloc_module, magic;
  /* Of the last launch. */
  char symbol[64];
  uint64_t key, args[64];
  uint32_t blocks, args_bytes, has_config, config[4];
  uint32_t profile_bytes, profile_type;
  void (*on_failure)(void *info);
};
