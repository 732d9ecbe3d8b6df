/* `Memory`: the base of an array. One from the arena keeps its worker's mapping alive. */

#include "native.h"

#include <sys/mman.h>

typedef struct {
    PyObject_HEAD
    Core *owner;
    void *start;
    size_t bytes;
    bool is_readonly;
} Memory;

PyObject *memory_new(Core *owner, void *start, size_t bytes, bool is_readonly) {
    Memory *self = (Memory *)PyType_GenericAlloc(types.memory, 0);
    if (!self) return NULL;
    self->owner = (Core *)Py_XNewRef((PyObject *)owner);
    self->start = start, self->bytes = bytes, self->is_readonly = is_readonly;
    return (PyObject *)self;
}

/* A closed worker frees nothing, and another array may keep its arena mapped for long. */
static void discard_pages(const Memory *self) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), start = (uintptr_t)self->start;
    uintptr_t first = (start + page - 1) / page * page, end = (start + self->bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_REMOVE);
}

static void memory_dealloc(Memory *self) {
    if (self->owner && is_ours(self->owner)) {
        if (free_array(self->owner, self->start) == DIST_CANCELLED) discard_pages(self);
    }
    Py_XDECREF((PyObject *)self->owner);
    free_object(self);
}

static int memory_get_buffer(Memory *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->start, (Py_ssize_t)self->bytes,
                             self->is_readonly, flags);
}

static PyMemberDef memory_members[] = {
    {"owner", T_OBJECT, offsetof(Memory, owner), READONLY, NULL},
    {0},
};

PyType_Spec memory_spec = {
    .name = "distworker._native.Memory",
    .basicsize = sizeof(Memory),
    .flags = Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, memory_dealloc},
                             {Py_bf_getbuffer, memory_get_buffer},
                             {Py_tp_members, memory_members},
                             {0}},
};
