/* Replies from other ranks. Each rank has a file of replies, with the same numbers for its slots. A
 * task writes to that of its own rank, and at its end the reply moves up to the submitter's. */

#include "native.h"

/* The reply follows. */
typedef struct {
    uint32_t slot, form;
    uint64_t author;
} Label;

static void pack(Replies *replies, uint32_t index, DistBytesFn put, void *sink) {
    Slot *slot = &replies->slots[index];
    uint32_t form = atomic_load(&slot->form);
    /* The tasks of a launch share a slot, so it is claimed as for writing. */
    if (!is_reply(form) || !atomic_compare_exchange_strong(&slot->form, &form, FORM_ERROR)) return;
    uint64_t bytes = slot->bytes;
    Label *parcel = bytes <= LARGEST_REPLY ? malloc(sizeof(Label) + bytes) : NULL;
    if (parcel && reply_copy(replies, index, (char *)(parcel + 1), bytes, false)) {
        *parcel = (Label){index, form, atomic_load(&slot->author)};
        put(sink, parcel, sizeof(Label) + bytes);
    }
    free(parcel);
    reply_discard(replies, index);
    atomic_store(&slot->author, 0);
    atomic_store(&slot->form, FORM_NOTHING);
}

void pack_replies(void *core, const void *params, size_t Py_UNUSED(bytes), DistBytesFn put,
                  void *sink) {
    Replies *replies = &((Core *)core)->replies;
    const Header *header = params;
    if (header->num_slots == 0) pack(replies, (uint32_t)header->slot, put, sink);
    for (uint32_t i = 0; i < header->num_slots; i++) {
        pack(replies, ((const uint32_t *)(header + 1))[i], put, sink);
    }
}

void unpack_reply(void *core, const void *parcel, size_t bytes) {
    Replies *replies = &((Core *)core)->replies;
    Label label;
    if (bytes < sizeof label) return;
    memcpy(&label, parcel, sizeof label);
    if (label.slot >= replies->capacity) return;
    Slot *slot = &replies->slots[label.slot];
    /* It replaces what an earlier attempt has left, but not the exception of another task. */
    uint32_t form = atomic_load(&slot->form);
    uint64_t author = atomic_load(&slot->author);
    if (label.author && author && author != label.author) return;
    if (form == FORM_ERROR && label.author) return;
    if (!atomic_compare_exchange_strong(&slot->form, &form, FORM_ERROR)) return;
    atomic_store(&slot->author, label.author);
    char *reply = (char *)parcel + sizeof label;
    bool is_kept = reply_copy(replies, label.slot, reply, bytes - sizeof label, true);
    atomic_store(&slot->form, is_kept ? label.form : FORM_NOTHING);
}
