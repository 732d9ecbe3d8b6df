/* `In`, `Out` and `InOut`, which say how a task uses an array, and `PerRank`, which deals an
 * argument out to the members of a group. */

#include "native.h"

static PyObject *mark_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    if (PyTuple_Size(args) != 1 || (keywords && PyDict_Size(keywords))) {
        return PyErr_Format(PyExc_TypeError, type == types.per_rank
                                                 ? "PerRank takes one sequence"
                                                 : "In, Out and InOut take one array");
    }
    Mark *self = (Mark *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->target = Py_NewRef(PyTuple_GetItem(args, 0));
    self->access = type == types.in ? DIST_IN : type == types.out ? DIST_OUT : DIST_INOUT;
    return (PyObject *)self;
}

static int mark_traverse(Mark *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->target);
    return 0;
}

static void mark_dealloc(Mark *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->target);
    free_object(self);
}

static PyObject *mark_repr(Mark *self) {
    OWNED name = PyType_GetName(Py_TYPE((PyObject *)self));
    return name ? PyUnicode_FromFormat("%U(%R)", name, self->target) : NULL;
}

static PyMemberDef mark_members[] = {
    {"target", T_OBJECT_EX, offsetof(Mark, target), READONLY, "What is marked."},
    {0},
};

PyType_Spec mark_spec = {
    .name = "distworker._native.Mark",
    .basicsize = sizeof(Mark),
    .flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, mark_dealloc},
                             {Py_tp_traverse, mark_traverse},
                             {Py_tp_repr, mark_repr},
                             {Py_tp_members, mark_members},
                             {0}},
};

#define MARK(type, doc)                                           \
    {                                                             \
        .name = "distworker." type, .slots = (PyType_Slot[]) {    \
            {Py_tp_new, mark_new}, {Py_tp_dealloc, mark_dealloc}, \
                {Py_tp_doc, type "(target, /)\n--\n\n" doc}, {0}  \
        }                                                         \
    }

PyType_Spec in_spec = MARK("In", "An array that the task reads.");
PyType_Spec out_spec =
    MARK("Out", "An array that the task writes in full, and does not read first.");
PyType_Spec inout_spec = MARK("InOut", "An array that the task reads and writes.");
PyType_Spec per_rank_spec =
    MARK("PerRank", "An argument of a group task, of which each member gets `target[rank]`.\n\n"
                    "It is a sequence or an array, marked or not, with an item for each member.");
