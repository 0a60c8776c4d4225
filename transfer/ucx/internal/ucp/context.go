package ucp

import (
	"bytes"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

var (
	ucpConfigRead        = bind("ucp_config_read")
	ucpConfigModify      = bind("ucp_config_modify")
	ucpConfigRelease     = bind("ucp_config_release")
	ucpInitVersion       = bind("ucp_init_version")
	ucpCleanup           = bind("ucp_cleanup")
	ucpContextQuery      = bind("ucp_context_query")
	ucpMemMap            = bind("ucp_mem_map")
	ucpMemUnmap          = bind("ucp_mem_unmap")
	ucpRkeyPack          = bind("ucp_rkey_pack")
	ucpRkeyBufferRelease = bind("ucp_rkey_buffer_release")
)

// requestBytes is the size of UCX's part of a request, which lies before the address that users see.
var requestBytes atomic.Int64

// clearRequest zeroes each request that a worker adds to its pool. A target never sets the data type
// of its answer to a get, yet follows it when it drops that answer, which crashes on what malloc left there.
var clearRequest = sync.OnceValue(func() uintptr {
	return purego.NewCallback(func(end unsafe.Pointer) {
		size := requestBytes.Load()
		clear(unsafe.Slice((*byte)(unsafe.Add(end, -size)), size))
	})
})

// A Context holds the devices, and the memory registered with them.
type Context struct {
	handle      uintptr
	memoryTypes uint64
}

// NewContext reads UCX's variables and files, and puts settings, whose names lack the UCX_ prefix, over them.
func NewContext(settings map[string]string) (*Context, error) {
	var config uintptr
	if err := ucpConfigRead.try(0, 0, uintptr(unsafe.Pointer(&config))); err != nil {
		return nil, err
	}
	defer ucpConfigRelease.call(config)
	for name, value := range settings {
		if err := modify(config, name, value); err != nil {
			return nil, fmt.Errorf("UCX_%s=%q: %w", name, value, err)
		}
	}
	c := &Context{}
	params := &contextParams{
		fieldMask: paramFeatures | paramRequestInit | paramWorkersShared,
		features:  featureRMA | featureWakeup | featureMessages, requestInit: clearRequest(), mtWorkersShared: 1,
	}
	err := ucpInitVersion.try(oldestMajor, oldestMinor, uintptr(unsafe.Pointer(params)), config, uintptr(unsafe.Pointer(&c.handle)))
	if err != nil {
		return nil, err
	}
	attr := &contextAttr{fieldMask: attrRequestSize | attrMemoryTypes}
	if err := ucpContextQuery.try(c.handle, uintptr(unsafe.Pointer(attr))); err != nil {
		c.Close()
		return nil, err
	}
	c.memoryTypes = attr.memoryTypes
	requestBytes.Store(int64(attr.requestSize))
	return c, nil
}

func modify(config uintptr, name, value string) error {
	cValue, err := unix.BytePtrFromString(value)
	if err != nil {
		return err
	}
	return ucpConfigModify.try(config, uintptr(unsafe.Pointer(unsafe.StringData(name+"\x00"))), uintptr(unsafe.Pointer(cValue)))
}

// Knows reports whether the library has a module for such memory, and found a device for it.
func (c *Context) Knows(t MemoryType) bool { return c.memoryTypes&(1<<t) != 0 }

// Close comes after every worker is closed and all memory is unmapped.
func (c *Context) Close() { ucpCleanup.call(c.handle) }

// Memory is a registered range.
type Memory struct {
	Address uintptr
	Type    MemoryType
	context *Context
	handle  uintptr
}

// Map registers a range. Its key allows reading and writing: UCX accepts a protection, and ignores it.
func (c *Context) Map(address uintptr, size int64, t MemoryType) (*Memory, error) {
	m := &Memory{Address: address, Type: t, context: c}
	params := &mapParams{
		fieldMask: mapAddress | mapLength | mapMemoryType,
		address:   address, length: uintptr(size), memoryType: t,
	}
	if err := ucpMemMap.try(c.handle, uintptr(unsafe.Pointer(params)), uintptr(unsafe.Pointer(&m.handle))); err != nil {
		return nil, err
	}
	return m, nil
}

// PackKey returns a key that is good for any worker of the context.
func (m *Memory) PackKey() ([]byte, error) {
	var buffer *byte
	var size uintptr
	if err := ucpRkeyPack.try(m.context.handle, m.handle, uintptr(unsafe.Pointer(&buffer)), uintptr(unsafe.Pointer(&size))); err != nil {
		return nil, err
	}
	defer ucpRkeyBufferRelease.call(uintptr(unsafe.Pointer(buffer)))
	return bytes.Clone(unsafe.Slice(buffer, size)), nil
}

// Unmap undoes Map.
func (m *Memory) Unmap() error { return ucpMemUnmap.try(m.context.handle, m.handle) }
