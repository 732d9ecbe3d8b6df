/* How results come back from children: one sparse file of shared memory per worker.
 *
 * It begins with a slot for each unfinished task. A reply that does not fit in its slot goes in the
 * slot's own stretch of the file, so a child allocates nothing and a killed one leaks nothing.
 * The host reads a slot only after its task has ended, and checks what it finds. */

#include "native.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

static off_t stretch_of(uint32_t slot) { return (off_t)((slot + (uint64_t)1) * LARGEST_REPLY); }

static int fail(void) {
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, "the shared memory for results");
    return -1;
}

static int map_slots(Replies *replies, uint32_t capacity) {
    void *slots =
        mmap(NULL, capacity * sizeof(Slot), PROT_READ | PROT_WRITE, MAP_SHARED, replies->file, 0);
    if (slots == MAP_FAILED) return fail();
    replies->slots = slots;
    replies->capacity = capacity;
    return 0;
}

/* A closed standard stream must not come to mean this file. */
static int adopt(Replies *replies, int file) {
    if (file < 0) return fail();
    replies->file = fcntl(file, F_DUPFD_CLOEXEC, 3);
    int outcome = replies->file < 0 ? fail() : 0;
    close(file);
    return outcome;
}

static int take_room(Replies *replies, uint32_t first, uint32_t room) {
    replies->first = first, replies->room = room;
    return (replies->unused = malloc(room * sizeof(uint32_t))) ? 0 : (PyErr_NoMemory(), -1);
}

int replies_create(Replies *replies, uint32_t capacity, uint32_t room) {
    if (adopt(replies, memfd_create("distworker-replies", MFD_CLOEXEC)) < 0) return -1;
    if (ftruncate(replies->file, (off_t)(capacity * sizeof(Slot))) < 0) return fail();
    return take_room(replies, 0, room) < 0 ? -1 : map_slots(replies, capacity);
}

int replies_share(Replies *replies, const Replies *from, uint32_t first, uint32_t room) {
    if (adopt(replies, fcntl(from->file, F_DUPFD_CLOEXEC, 3)) < 0) return -1;
    return take_room(replies, first, room) < 0 ? -1 : map_slots(replies, first + room);
}

int replies_open(Replies *replies, const char *path, uint32_t capacity) {
    return adopt(replies, open(path, O_RDWR | O_CLOEXEC)) < 0 ? -1 : map_slots(replies, capacity);
}

void replies_close(Replies *replies) {
    if (replies->slots) munmap(replies->slots, replies->capacity * sizeof(Slot));
    if (replies->file > 0) close(replies->file);
    free(replies->unused);
    *replies = (Replies){0};
}

int slots_take(Replies *replies, uint32_t count, uint32_t *slots) {
    if (count > replies->room - slots_in_use(replies)) {
        PyErr_Format(PyExc_MemoryError, "too many nested tasks are unfinished; the limit is %u",
                     replies->room);
        return -1;
    }
    for (uint32_t i = 0; i < count; i++) {
        slots[i] = replies->num_unused ? replies->unused[--replies->num_unused]
                                       : replies->first + replies->fresh++;
        Slot *slot = &replies->slots[slots[i]];
        atomic_store_explicit(&slot->progress, WAITING, memory_order_relaxed);
        atomic_store_explicit(&slot->form, FORM_NOTHING, memory_order_relaxed);
        atomic_store_explicit(&slot->author, 0, memory_order_relaxed);
        slot->bytes = 0;
    }
    return 0;
}

void reply_discard(Replies *replies, uint32_t index) {
    if (replies->slots[index].bytes > sizeof replies->slots->data) {
        fallocate(replies->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, stretch_of(index),
                  LARGEST_REPLY);
    }
}

void slots_give_back(Replies *replies, uint32_t count, const uint32_t *slots) {
    for (uint32_t i = 0; i < count; i++) {
        reply_discard(replies, slots[i]);
        replies->unused[replies->num_unused++] = slots[i];
    }
}

bool reply_copy(Replies *replies, uint32_t index, char *data, size_t bytes, bool is_write) {
    Slot *slot = &replies->slots[index];
    if (is_write) slot->bytes = bytes;
    if (bytes <= sizeof slot->data) {
        memcpy(is_write ? slot->data : data, is_write ? data : slot->data, bytes);
        return true;
    }
    for (size_t done = 0; done < bytes;) {
        off_t at = stretch_of(index) + (off_t)done;
        ssize_t moved = is_write ? pwrite(replies->file, data + done, bytes - done, at)
                                 : pread(replies->file, data + done, bytes - done, at);
        if (moved == 0) errno = EIO;
        if (moved <= 0 && errno != EINTR) return false;
        if (moved > 0) done += (size_t)moved;
    }
    return true;
}

static int check_length(uint64_t bytes) {
    if (bytes <= LARGEST_REPLY) return 0;
    PyErr_SetString(PyExc_MemoryError, "the result is too large; the limit is 64 GiB");
    return -1;
}

int reply_write(Replies *replies, uint32_t index, Form form, const char *data, size_t bytes) {
    Slot *slot = &replies->slots[index];
    if (check_length(bytes) < 0) return -1;
    if (!reply_copy(replies, index, (char *)data, bytes, true)) return fail();
    atomic_store_explicit(&slot->form, form, memory_order_release);
    return 0;
}

PyObject *reply_read(Replies *replies, uint32_t index, Form *form) {
    Slot *slot = &replies->slots[index];
    *form = atomic_load_explicit(&slot->form, memory_order_acquire);
    uint64_t bytes = slot->bytes;
    if (!is_reply(*form)) {
        *form = FORM_NOTHING;
        Py_RETURN_NONE;
    }
    if (bytes <= sizeof slot->data) {
        if (*form == FORM_VALUE) return read_plain(&(Reader){slot->data, slot->data + bytes});
        return PyBytes_FromStringAndSize(slot->data, (Py_ssize_t)bytes);
    }
    OWNED copy =
        check_length(bytes) < 0 ? NULL : PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    char *data = copy ? PyBytes_AsString(copy) : NULL;
    if (!data) return NULL;
    if (!reply_copy(replies, index, data, bytes, false)) return fail(), NULL;
    return *form == FORM_VALUE ? read_plain(&(Reader){data, data + bytes}) : Py_NewRef(copy);
}
