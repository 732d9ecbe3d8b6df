/* From an array to the bytes that it covers, and back to an array in a child. */

#include "native.h"

typedef struct {
    PyObject_HEAD
    unsigned long long address, nbytes;
} Token;

/* How a view lies in its `DistArg`. Its layout, its shape and its strides follow. */
typedef struct {
    /* From the argument's first byte to element 0, and to the byte after its last. */
    Py_ssize_t offset, span;
    uint32_t arg;
    uint8_t ndim;
    bool is_readonly;
} View;

typedef struct {
    size_t count, stride;
} Axis;

/* Sets `arg` to the bytes of `array` if they are a range or a tile, and gives true. Otherwise sets
 * it to their hull. */
static bool cover(const Py_buffer *array, DistArg *arg, View *view) {
    Axis axes[PyBUF_MAX_NDIM];
    int num_axes = 0;
    view->span = array->len ? array->itemsize : 0;
    for (int i = 0; array->len && i < array->ndim; i++) {
        Axis axis = {(size_t)array->shape[i], (size_t)labs(array->strides[i])};
        if (axis.count == 1 || axis.stride == 0) continue;
        Py_ssize_t reach = (Py_ssize_t)((axis.count - 1) * axis.stride);
        view->span += reach;
        if (array->strides[i] < 0) view->offset += reach;
        int at = num_axes++;
        for (; at > 0 && axes[at - 1].stride > axis.stride; at--) axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    arg->ptr = (char *)array->buf - view->offset;
    arg->bytes = (size_t)view->span;

    size_t run = (size_t)array->itemsize, rows = 1;
    int next = 0;
    for (; next < num_axes && axes[next].stride <= run; next++) {
        run += (axes[next].count - 1) * axes[next].stride;
    }
    if (next == num_axes) return true;
    size_t stride = axes[next].stride;
    for (; next < num_axes && axes[next].stride == rows * stride; next++) rows *= axes[next].count;
    if (next < num_axes || rows > DIST_MAX_ROWS) return false;
    arg->bytes = run, arg->rows = rows, arg->stride = stride;
    return true;
}

int keep(Uses *uses, PyObject *object) {
    if (!uses->kept && !(uses->kept = PyList_New(0))) return -1;
    return PyList_Append(uses->kept, object);
}

/* Without a `mark`, the array is read, and written if it can be. */
static int add_buffer(Uses *uses, Writer *call, const Py_buffer *array, PyObject *layout,
                      Mark *mark) {
    DistArg arg = {.access = mark ? mark->access : array->readonly ? DIST_IN : DIST_INOUT};
    if (array->readonly && arg.access != DIST_IN) {
        PyErr_SetString(PyExc_ValueError, "a read-only array cannot be Out or InOut");
        return -1;
    }
    View view = {.arg = (uint32_t)(uses->args->length / sizeof arg),
                 .ndim = (uint8_t)array->ndim,
                 .is_readonly = arg.access == DIST_IN};
    /* The gaps of a hull have to come back as they were. */
    if (!cover(array, &arg, &view) && arg.access == DIST_OUT) arg.access = DIST_INOUT;
    uses->has_large |= view.span >= LARGE;
    write_bytes(uses->args, &arg, sizeof arg);
    if (call) {
        WRITE(call, char, TAG_VIEW);
        write_bytes(call, &view, sizeof view);
        write_blob(call, layout);
        for (int i = 0; i < array->ndim; i++) WRITE(call, Py_ssize_t, array->shape[i]);
        for (int i = 0; i < array->ndim; i++) WRITE(call, Py_ssize_t, array->strides[i]);
    }
    return 1;
}

static int add_token(Uses *uses, Writer *call, Token *token, Mark *mark) {
    DistArg arg = {.ptr = (void *)(uintptr_t)token->address,
                   .bytes = token->nbytes,
                   .access = mark ? mark->access : DIST_INOUT,
                   .flags = DIST_ARG_NO_COPY};
    write_bytes(uses->args, &arg, sizeof arg);
    if (call) {
        WRITE(call, char, TAG_TOKEN);
        WRITE(call, unsigned long long, token->address);
        WRITE(call, unsigned long long, token->nbytes);
    }
    return 1;
}

int add_view(Uses *uses, Writer *call, PyObject *value) {
    Mark *mark = is_mark(value) ? (Mark *)value : NULL;
    PyObject *array = mark ? mark->target : value;
    if (Py_TYPE(array) == types.token) return add_token(uses, call, (Token *)array, mark);

    OWNED layout = NULL;
    OWNED adapted = NULL;
    if ((PyObject *)Py_TYPE(array) == python.ndarray) {
        OWNED dtype = PyObject_GetAttr(array, names.dtype);
        if (!dtype || !(layout = CALL(python.layout_of, dtype))) return -1;
    }
    if (!layout || layout == Py_None) {
        if (!(adapted = CALL(python.adapt, array, mark ? Py_True : Py_False))) return -1;
        if (adapted == Py_None) return 0;
        Py_CLEAR(layout);
        if (!PyArg_ParseTuple(adapted, "OS", &array, &layout)) return -1;
        Py_INCREF(layout);
    }
    Py_buffer buffer;
    if (keep(uses, array) < 0 || PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES) < 0) return -1;
    int outcome = add_buffer(uses, call, &buffer, layout, mark);
    PyBuffer_Release(&buffer);
    return outcome;
}

static PyObject *read_sizes(Reader *reader, int count) {
    OWNED tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        Py_ssize_t size;
        PyObject *item = READ(reader, size) < 0 ? NULL : PyLong_FromSsize_t(size);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) return NULL;
    }
    return Py_XNewRef(tuple);
}

PyObject *read_view(Reader *reader, const DistCall *call) {
    View view;
    OWNED layout = READ(reader, view) < 0 ? NULL : read_blob(reader);
    OWNED shape = layout ? read_sizes(reader, view.ndim) : NULL;
    OWNED strides = shape ? read_sizes(reader, view.ndim) : NULL;
    OWNED element = strides ? CALL(python.element_of, layout) : NULL;
    OWNED offset = element ? PyLong_FromSsize_t(view.offset) : NULL;
    if (!offset) return NULL;
    /* An empty array is never staged, so its address may mean nothing here. */
    static _Alignas(64) char nothing;
    void *start = view.span ? call->args[view.arg].ptr : &nothing;
    PyObject *dtype = PyTuple_GetItem(element, 0), *wrap = PyTuple_GetItem(element, 1);
    /* Other libraries have no read-only arrays. */
    OWNED memory = memory_new(NULL, start, (size_t)view.span, view.is_readonly && wrap == Py_None);
    OWNED array =
        memory ? CALL(python.ndarray, shape, dtype, memory, offset, view.span ? strides : Py_None)
               : NULL;
    return array && wrap != Py_None ? CALL(wrap, array) : Py_XNewRef(array);
}

PyObject *read_token(Reader *reader) {
    unsigned long long fields[2];
    if (READ(reader, fields) < 0) return NULL;
    return PyObject_CallFunction((PyObject *)types.token, "KK", fields[0], fields[1]);
}

static PyObject *token_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *address, *length = NULL;
    uint64_t start, bytes = 1;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|O:Token",
                                     (char *[]){"address", "nbytes", NULL}, &address, &length) ||
        to_count(address, "address", INT64_MAX, &start) < 0 ||
        (length && to_count(length, "nbytes", DIST_MAX_ARG_BYTES, &bytes) < 0)) {
        return NULL;
    }
    if (start == 0) return PyErr_Format(PyExc_ValueError, "a token's `address` cannot be 0");
    Token *self = (Token *)PyType_GenericAlloc(type, 0);
    if (self) self->address = start, self->nbytes = bytes;
    return (PyObject *)self;
}

static PyObject *token_repr(Token *self) {
    return PyUnicode_FromFormat("Token(%p, %llu)", (void *)(uintptr_t)self->address, self->nbytes);
}

static PyMemberDef token_members[] = {
    {"address", T_ULONGLONG, offsetof(Token, address), READONLY, NULL},
    {"nbytes", T_ULONGLONG, offsetof(Token, nbytes), READONLY, NULL},
    {0},
};

PyType_Spec token_spec = {
    .name = "distworker.Token",
    .basicsize = sizeof(Token),
    .slots =
        (PyType_Slot[]){{Py_tp_new, token_new},
                        {Py_tp_repr, token_repr},
                        {Py_tp_members, token_members},
                        {Py_tp_doc, "Token(address, nbytes=1)\n--\n\n"
                                    "Addresses that order tasks, and are never read or copied."},
                        {0}},
};
