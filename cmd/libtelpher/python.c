// The Python package's way to stores, loads, puts and gets, and no part of the C ABI.
// Packing a request in Python and passing it through ctypes takes much longer.

#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include "telpher.h"

// These are of CPython's stable ABI. Being weak, they need no Python to build the library, or to load it.
#define PYTHON extern __attribute__((weak))
typedef struct PyObject PyObject;
typedef struct {
    const char *name;
    PyObject *(*call)(PyObject *self, PyObject *arguments);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_VARARGS = 1 };
PYTHON int PyBytes_AsStringAndSize(PyObject *, char **, ssize_t *);
PYTHON PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *self, PyObject *module);
PYTHON int PyErr_BadArgument(void);
PYTHON PyObject *PyErr_NoMemory(void);
PYTHON PyObject *PyErr_Occurred(void);
PYTHON PyObject *PyList_GetItem(PyObject *, ssize_t);
PYTHON ssize_t PyList_Size(PyObject *);
PYTHON long PyLong_AsLong(PyObject *);
PYTHON PyObject *PyLong_FromLong(long);
PYTHON PyObject *PyObject_GetAttr(PyObject *, PyObject *name);
PYTHON PyObject *PyObject_Type(PyObject *);
PYTHON PyObject *PySequence_List(PyObject *);
PYTHON ssize_t PySequence_Size(PyObject *);
PYTHON PyObject *PyTuple_GetItem(PyObject *, ssize_t);
PYTHON PyObject *PyUnicode_InternFromString(const char *);
PYTHON void Py_DecRef(PyObject *);
PYTHON PyObject PyList_Type;

// The names of a Chunk's fields.
static PyObject *key, *parent, *group, *first_block, *rows, *blocks;

// The functions below return 0 or NULL with an exception set, which the package replaces with one that names the cause.

static int read_integer(PyObject *object, int32_t *to) {
    long value = PyLong_AsLong(object);
    *to = (int32_t)value;
    return *to != value ? PyErr_BadArgument() : value != -1 || !PyErr_Occurred();
}

static int read_integer_field(PyObject *chunk, PyObject *name, int32_t *to) {
    PyObject *field = PyObject_GetAttr(chunk, name);
    int ok = field && read_integer(field, to);
    Py_DecRef(field);
    return ok;
}

static int read_key_field(PyObject *chunk, PyObject *name, uint8_t *to) {
    char *bytes;
    ssize_t size;
    PyObject *field = PyObject_GetAttr(chunk, name);
    int ok = field && !PyBytes_AsStringAndSize(field, &bytes, &size) && (size == TELPHER_KEY_BYTES || PyErr_BadArgument());
    if (ok) memcpy(to, bytes, TELPHER_KEY_BYTES);
    Py_DecRef(field);
    return ok;
}

// Returns a new reference to a chunk's blocks, as a list. An iterator, which may have no end, is refused.
static PyObject *list_of_blocks(PyObject *chunk) {
    PyObject *field = PyObject_GetAttr(chunk, blocks);
    if (!field) return NULL;
    PyObject *type = PyObject_Type(field);
    Py_DecRef(type);
    if (type == &PyList_Type) return field;
    PyObject *list = PySequence_Size(field) < 0 ? NULL : PySequence_List(field);
    Py_DecRef(field);
    return list;
}

// A request's memory. lists has a reference to each chunk's blocks.
typedef struct {
    telpher_chunk *chunks;
    PyObject **lists;
    size_t chunk_count;
    int32_t *ids;
    size_t id_count;
} packing;

// Each id is an object of its own, seldom in the processor's caches. Reading in three passes lets those misses overlap.
static int pack(PyObject *chunks, packing *p) {
    for (size_t i = 0; i < p->chunk_count; i++) {
        if (!(p->lists[i] = list_of_blocks(PyTuple_GetItem(chunks, i)))) return 0;
    }
    for (size_t i = 0; i < p->chunk_count; i++) {
        PyObject *chunk = PyTuple_GetItem(chunks, i);
        telpher_chunk *to = &p->chunks[i];
        *to = (telpher_chunk){.size = sizeof *to, .block_count = PyList_Size(p->lists[i])};
        for (size_t j = 0; j < to->block_count; j++) __builtin_prefetch(PyList_GetItem(p->lists[i], j));
        p->id_count += to->block_count;
        int32_t row_count;
        if (!read_key_field(chunk, key, to->key) || !read_key_field(chunk, parent, to->parent) ||
            !read_integer_field(chunk, group, &to->group) || !read_integer_field(chunk, first_block, &to->first_block) ||
            !read_integer_field(chunk, rows, &row_count)) {
            return 0;
        }
        to->rows = row_count;
    }
    int32_t *next = p->ids = calloc(p->id_count + 1, sizeof *p->ids);
    if (!next) return PyErr_NoMemory() != NULL;
    for (size_t i = 0; i < p->chunk_count; i++) {
        for (size_t j = 0; j < p->chunks[i].block_count; j++) {
            PyObject *id = PyList_GetItem(p->lists[i], j); // NULL if the list has shrunk
            if (!id || !read_integer(id, next++)) return 0;
        }
    }
    return 1;
}

// submit(worker, store, wait, by_layer, unordered, stream, ttl_ns, saves_ns, a tuple of chunks, tenant)
// returns the job's handle, or a negative status.
static PyObject *submit(PyObject *self, PyObject *arguments) {
    enum { WORKER, STORE, WAIT, BY_LAYER, UNORDERED, STREAM, TTL, SAVES, CHUNKS, TENANT };
    long given[CHUNKS];
    PyObject *chunks = PyTuple_GetItem(arguments, CHUNKS), *result = NULL;
    PyObject *tag = chunks ? PyTuple_GetItem(arguments, TENANT) : NULL;
    char *tenant;
    ssize_t tenant_bytes;
    if (!tag || PyBytes_AsStringAndSize(tag, &tenant, &tenant_bytes)) return NULL;
    if (tenant_bytes != TELPHER_TENANT_BYTES && !PyErr_BadArgument()) return NULL;
    for (int i = 0; i < CHUNKS; i++) {
        if ((given[i] = PyLong_AsLong(PyTuple_GetItem(arguments, i))) == -1 && PyErr_Occurred()) return NULL;
    }
    size_t count = PySequence_Size(chunks);
    packing p = {.chunks = calloc(count + 1, sizeof *p.chunks), .lists = calloc(count + 1, sizeof *p.lists), .chunk_count = count};
    if (!p.chunks || !p.lists) {
        PyErr_NoMemory();
    } else if (pack(chunks, &p)) {
        telpher_request request = {
            .size = sizeof request, .chunks = p.chunks, .chunk_count = count, .blocks = p.ids, .block_count = p.id_count,
            .stream = (void *)given[STREAM], .unordered = given[UNORDERED] != 0, .wait = given[WAIT] != 0,
            .by_layer = given[BY_LAYER], .tenant = (uint8_t *)tenant, .ttl_ns = given[TTL], .saves_ns = given[SAVES],
        };
        telpher_handle job;
        telpher_status status = (given[STORE] ? telpher_store : telpher_load)(given[WORKER], &request, &job);
        result = PyLong_FromLong(status < 0 ? status : (long)job);
    }
    for (PyObject **list = p.lists; list && *list; list++) Py_DecRef(*list);
    free(p.chunks);
    free(p.lists);
    free(p.ids);
    return result;
}

// Returns submit as a Python function. The caller holds the GIL.
PyObject *telpherPythonSubmit(void) {
    static PyMethodDef method = {"submit", submit, METH_VARARGS, NULL};
    int ok = (key = PyUnicode_InternFromString("key")) && (parent = PyUnicode_InternFromString("parent")) &&
             (group = PyUnicode_InternFromString("group")) && (blocks = PyUnicode_InternFromString("blocks")) &&
             (first_block = PyUnicode_InternFromString("first_block")) && (rows = PyUnicode_InternFromString("rows"));
    return ok ? PyCFunction_NewEx(&method, NULL, NULL) : NULL;
}

telpher_status move_for_python(telpher_handle on, telpher_post *post, int get, telpher_handle *job);

// move(endpoint or list, get, a packed telpher_post) returns the job's handle, 0 if it has already succeeded, or a negative status.
static PyObject *move(PyObject *self, PyObject *arguments) {
    PyObject *packed = PyTuple_GetItem(arguments, 2);
    char *post;
    ssize_t size;
    if (!packed || PyBytes_AsStringAndSize(packed, &post, &size)) return NULL;
    long on = PyLong_AsLong(PyTuple_GetItem(arguments, 0)), get = PyLong_AsLong(PyTuple_GetItem(arguments, 1));
    if (PyErr_Occurred() || (size != sizeof(telpher_post) && !PyErr_BadArgument())) return NULL;
    telpher_handle job;
    telpher_status status = move_for_python(on, (telpher_post *)post, get, &job);
    return PyLong_FromLong(status < 0 ? status : (long)job);
}

// Returns move as a Python function. The caller holds the GIL.
PyObject *telpherPythonMove(void) {
    static PyMethodDef method = {"move", move, METH_VARARGS, NULL};
    return PyCFunction_NewEx(&method, NULL, NULL);
}
