/* Plain values as bytes, so that the commonest arguments and results need no pickler. */

#include "native.h"

/* Past these, pickle is as quick, and it keeps shared objects shared. */
#define MOST_TEXT 4096
#define MOST_ITEMS 16
#define MOST_DEPTH 2

void writer_free(Writer *writer) {
    if (writer->data != writer->first) free(writer->data);
}

void write_bytes(Writer *writer, const void *data, size_t bytes) {
    if (bytes > writer->capacity - writer->length) {
        size_t capacity = writer->capacity * 2 + bytes;
        char *larger = malloc(capacity);
        if (!larger) {
            writer->has_failed = true;
            return;
        }
        memcpy(larger, writer->data, writer->length);
        writer_free(writer);
        writer->data = larger;
        writer->capacity = capacity;
    }
    memcpy(writer->data + writer->length, data, bytes);
    writer->length += bytes;
}

static void write_sized(Writer *writer, const char *data, Py_ssize_t bytes) {
    WRITE(writer, Py_ssize_t, bytes);
    write_bytes(writer, data, (size_t)bytes);
}

void write_blob(Writer *writer, PyObject *blob) {
    write_sized(writer, PyBytes_AsString(blob), PyBytes_Size(blob));
}

int writer_check(const Writer *writer) { return writer->has_failed ? (PyErr_NoMemory(), -1) : 0; }

static bool write_numpy_scalar(Writer *writer, PyObject *value) {
    PyObject *code = PyDict_GetItem(python.scalar_types, (PyObject *)Py_TYPE(value));
    Py_buffer buffer;
    if (!code) return false;
    if (PyObject_GetBuffer(value, &buffer, PyBUF_SIMPLE) < 0) return PyErr_Clear(), false;
    WRITE(writer, char, 'n');
    WRITE(writer, uint8_t, (uint8_t)PyLong_AsLong(code));
    write_sized(writer, buffer.buf, buffer.len);
    PyBuffer_Release(&buffer);
    return true;
}

static bool write_nested(Writer *writer, PyObject *value, int depth) {
    if (value == Py_None || PyBool_Check(value)) {
        WRITE(writer, char, value == Py_None ? 'N' : value == Py_True ? 'T' : 'F');
    } else if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) return false;
        WRITE(writer, char, 'i');
        WRITE(writer, long long, number);
    } else if (PyFloat_CheckExact(value)) {
        WRITE(writer, char, 'f');
        WRITE(writer, double, PyFloat_AsDouble(value));
    } else if (PyUnicode_CheckExact(value) && PyUnicode_GetLength(value) <= MOST_TEXT) {
        Py_ssize_t bytes;
        const char *text = PyUnicode_AsUTF8AndSize(value, &bytes);
        /* It has a lone surrogate. */
        if (!text) return PyErr_Clear(), false;
        WRITE(writer, char, 's');
        write_sized(writer, text, bytes);
    } else if (PyBytes_CheckExact(value) && PyBytes_Size(value) <= MOST_TEXT) {
        WRITE(writer, char, 'b');
        write_blob(writer, value);
    } else if (PyTuple_CheckExact(value) && PyTuple_Size(value) <= MOST_ITEMS &&
               depth < MOST_DEPTH) {
        WRITE(writer, char, 't');
        WRITE(writer, uint8_t, (uint8_t)PyTuple_Size(value));
        for (Py_ssize_t i = 0; i < PyTuple_Size(value); i++) {
            if (!write_nested(writer, PyTuple_GetItem(value, i), depth + 1)) return false;
        }
    } else {
        return write_numpy_scalar(writer, value);
    }
    return true;
}

bool write_plain(Writer *writer, PyObject *value) {
    size_t before = writer->length;
    if (write_nested(writer, value, 0)) return true;
    writer->length = before;
    return false;
}

static void *garbled(void) {
    return PyErr_Format(PyExc_RuntimeError, "a task's message was overwritten in shared memory");
}

static const char *skip(Reader *reader, size_t bytes) {
    if (bytes > (size_t)(reader->end - reader->at)) return garbled();
    reader->at += bytes;
    return reader->at - bytes;
}

int read_into(Reader *reader, void *out, size_t bytes) {
    const char *data = skip(reader, bytes);
    return data ? (memcpy(out, data, bytes), 0) : -1;
}

const char *skip_blob(Reader *reader, Py_ssize_t *bytes) {
    return READ(reader, *bytes) < 0 ? NULL : skip(reader, (size_t)*bytes);
}

PyObject *read_blob(Reader *reader) {
    Py_ssize_t bytes;
    const char *data = skip_blob(reader, &bytes);
    return data ? PyBytes_FromStringAndSize(data, bytes) : NULL;
}

static PyObject *read_nested(Reader *reader, int depth) {
    char tag;
    if (READ(reader, tag) < 0) return NULL;
    switch (tag) {
    case 'N': Py_RETURN_NONE;
    case 'T': Py_RETURN_TRUE;
    case 'F': Py_RETURN_FALSE;
    case 'b': return read_blob(reader);
    case 'i': {
        long long number;
        return READ(reader, number) < 0 ? NULL : PyLong_FromLongLong(number);
    }
    case 'f': {
        double number;
        return READ(reader, number) < 0 ? NULL : PyFloat_FromDouble(number);
    }
    case 's': {
        Py_ssize_t bytes;
        const char *text = skip_blob(reader, &bytes);
        return text ? PyUnicode_DecodeUTF8(text, bytes, NULL) : NULL;
    }
    case 'n': {
        uint8_t code;
        OWNED bytes = READ(reader, code) < 0 ? NULL : read_blob(reader);
        OWNED array = bytes ? PyObject_CallFunction(python.frombuffer, "OC", bytes, code) : NULL;
        return array ? PySequence_GetItem(array, 0) : NULL;
    }
    case 't': {
        uint8_t count;
        if (depth == MOST_DEPTH || READ(reader, count) < 0) return garbled();
        OWNED tuple = PyTuple_New(count);
        for (uint8_t i = 0; tuple && i < count; i++) {
            PyObject *item = read_nested(reader, depth + 1);
            if (!item || PyTuple_SetItem(tuple, i, item) < 0) return NULL;
        }
        return Py_XNewRef(tuple);
    }
    default: return garbled();
    }
}

PyObject *read_plain(Reader *reader) { return read_nested(reader, 0); }
