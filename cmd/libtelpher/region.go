package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
)

type region struct {
	*transfer.Region
	agent *agent
	// release gives back what was borrowed for the region.
	release func() error
}

func (*region) kind() string { return "region" }

//export telpherRegister
func telpherRegister(handle C.telpher_handle, memory *C.telpher_memory, out *C.telpher_region) C.telpher_status {
	return serve(func() error {
		a, handleErr := find[*agent](handle, "agent")
		outErr := checkSize("region", out)
		memoryErr := checkSize("memory", memory)
		if err := cmp.Or(handleErr, outErr, memoryErr); err != nil {
			return err
		}
		fill(out, C.telpher_region{})
		r := &region{agent: a, release: func() error { return nil }}
		if err := r.open(memory); err != nil {
			return errors.Join(err, r.release())
		}
		if dev := r.Memory().Device(); isGPU(dev) {
			a.gpus.Store(r.Key(), dev)
		}
		address := cmp.Or(uintptr(unsafe.Pointer(unsafe.SliceData(r.Bytes()))), r.Memory().Address())
		made := C.telpher_region{handle: register(r), address: C.uintptr_t(address), bytes: C.int64_t(r.Size())}
		setText(made.key[:], r.Key().String())
		fill(out, made)
		return nil
	})
}

func (r *region) open(m *C.telpher_memory) (err error) {
	access := transfer.Access(m.access)
	switch {
	case m.access < C.TELPHER_ACCESS_LOCAL_ONLY || m.access > C.TELPHER_ACCESS_READ_WRITE:
		return invalidf("an access of %d: want one of TELPHER_ACCESS_LOCAL_ONLY, _READ_ONLY, _WRITE_ONLY and _READ_WRITE", m.access)
	case m.source < C.TELPHER_MEMORY_BORROWED || m.source > C.TELPHER_MEMORY_FILE:
		return invalidf("a source of %d: want one of TELPHER_MEMORY_BORROWED, _ALLOCATED and _FILE", m.source)
	case m.source != C.TELPHER_MEMORY_BORROWED && m.address != 0:
		return invalidf("the address is %#x, and the memory is not borrowed", m.address)
	case m.source == C.TELPHER_MEMORY_FILE:
		return r.openFile(int64(m.fd), access)
	}
	dev, err := r.agent.devices.open("the memory", m.device)
	switch size := int64(m.bytes); {
	case err != nil:
	case size == 0:
		r.Region, err = r.agent.RegisterBytes(nil, access)
	case m.source == C.TELPHER_MEMORY_BORROWED:
		err = r.borrow(dev, uintptr(m.address), size, access)
	case isGPU(dev):
		r.Region, err = r.agent.AllocOn(context.Background(), dev, device.Local, size, access)
	default:
		r.Region, err = r.agent.Alloc(context.Background(), size, access)
	}
	return err
}

func (r *region) borrow(dev *device.Device, address uintptr, size int64, access transfer.Access) error {
	memory, err := dev.WrapMemory(address, size)
	if err != nil {
		return err
	}
	r.release = func() error { return unwrap(memory) }
	if isGPU(dev) {
		r.Region, err = r.agent.Register(memory, access)
		return err
	}
	if err := contain(func() error { probe(memory.Bytes(), access); return nil }); err != nil {
		return fmt.Errorf("%d bytes at %#x are unmapped, or too protected for %s access: %w", size, address, access, err)
	}
	r.Region, err = r.agent.RegisterBytes(memory.Bytes(), access)
	return err
}

// probe faults now if an end of the memory does not allow the access. At a peer's request that would end the process.
func probe(b []byte, access transfer.Access) {
	for _, end := range []*byte{&b[0], &b[len(b)-1]} {
		word := (*uint32)(unsafe.Add(unsafe.Pointer(end), -int(uintptr(unsafe.Pointer(end))%4)))
		if held := atomic.LoadUint32(word); access&transfer.WriteOnly != 0 {
			atomic.CompareAndSwapUint32(word, held, held)
		}
	}
}

func (r *region) openFile(fd int64, access transfer.Access) error {
	if fd < 0 || fd > math.MaxInt32 {
		return invalidf("%d is no file descriptor", fd)
	}
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return invalidf("file descriptor %d: %v", fd, err)
	}
	file := os.NewFile(uintptr(own), fmt.Sprint("file descriptor ", fd))
	r.release = file.Close
	r.Region, err = r.agent.RegisterFile(file, access)
	return err
}

func (r *region) close(ctx context.Context) error {
	if err := r.Close(ctx); err != nil {
		return err
	}
	r.agent.gpus.Delete(r.Key())
	return r.release()
}

func readKey(name string, text *C.char) (transfer.Key, error) {
	if text == nil {
		return transfer.Key{}, invalidf("%s is NULL", name)
	}
	key, err := transfer.ParseKey(C.GoString(text))
	if err != nil {
		return key, fmt.Errorf("%s: %w", name, err)
	}
	return key, nil
}

//export telpherKeyBytes
func telpherKeyBytes(text *C.char, bytes *C.int64_t) C.telpher_status {
	return serve(func() error {
		if bytes == nil {
			return invalidf("bytes is NULL")
		}
		key, err := readKey("the key", text)
		*bytes = C.int64_t(key.Size())
		return err
	})
}
