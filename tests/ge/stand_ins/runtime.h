// A vendor's runtime/rt.h, with a type that ours lacks and an rtMalloc unlike ours.
#pragma once

#include <stdint.h>

typedef void *rtStream_t;
typedef struct { char bytes[272]; } rtL2Ctrl_t;

extern "C" int32_t rtMalloc(void **, uint64_t, uint32_t);
