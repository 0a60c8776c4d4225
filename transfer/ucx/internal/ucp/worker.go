package ucp

import (
	"bytes"
	"errors"
	"unsafe"
)

var (
	ucpWorkerCreate         = bind("ucp_worker_create")
	ucpWorkerDestroy        = bind("ucp_worker_destroy")
	ucpWorkerGetAddress     = bind("ucp_worker_get_address")
	ucpWorkerReleaseAddress = bind("ucp_worker_release_address")
	ucpWorkerGetEfd         = bind("ucp_worker_get_efd")
	ucpWorkerArm            = bind("ucp_worker_arm")
	ucpWorkerProgress       = bind("ucp_worker_progress")
	ucpWorkerFlush          = bind("ucp_worker_flush_nbx")
)

// A Worker has its own sockets and queue pairs.
type Worker struct {
	// Events is an epoll descriptor, which after Arm becomes readable when Progress has work.
	Events int32
	handle uintptr
}

// NewWorker starts to listen on the context's devices.
func (c *Context) NewWorker() (*Worker, error) {
	w := &Worker{}
	params := &workerParams{fieldMask: workerThreadMode | workerFlags, threadMode: threadSerialized, flags: ignoreRequestLeak}
	if err := ucpWorkerCreate.try(c.handle, uintptr(unsafe.Pointer(params)), uintptr(unsafe.Pointer(&w.handle))); err != nil {
		return nil, err
	}
	if err := ucpWorkerGetEfd.try(w.handle, uintptr(unsafe.Pointer(&w.Events))); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// Address returns what another worker connects to.
func (w *Worker) Address() ([]byte, error) {
	var address *byte
	var size uintptr
	if err := ucpWorkerGetAddress.try(w.handle, uintptr(unsafe.Pointer(&address)), uintptr(unsafe.Pointer(&size))); err != nil {
		return nil, err
	}
	defer ucpWorkerReleaseAddress.call(w.handle, uintptr(unsafe.Pointer(address)))
	return bytes.Clone(unsafe.Slice(address, size)), nil
}

// Progress does some work without waiting, and reports whether there was any.
func (w *Worker) Progress() bool { return uint32(ucpWorkerProgress.call(w.handle)) != 0 }

// Arm reports whether the caller may now sleep on Events. Otherwise Progress has work.
func (w *Worker) Arm() (bool, error) {
	err := ucpWorkerArm.try(w.handle)
	if errors.Is(err, errBusy) {
		return false, nil
	}
	return err == nil, err
}

// Flush completes when the worker's endpoints are connected and their operations complete.
// It succeeds also when an endpoint has failed.
func (w *Worker) Flush() (Request, error) {
	return ucpWorkerFlush.start(w.handle, uintptr(unsafe.Pointer(&requestParams{})))
}

// Close destroys the worker, which then touches no memory. Its keys and endpoint are closed first.
func (w *Worker) Close() {
	handlers.Delete(w.handle)
	ucpWorkerDestroy.call(w.handle)
}
