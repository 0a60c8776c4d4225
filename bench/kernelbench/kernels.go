package kernelbench

import (
	"cmp"
	"context"
	_ "embed" // for the kernels
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen -arch sm_70 kernels.cu
//go:embed kernels.ptx
var kernelsPTX string

var hostKernels = map[string]device.HostKernel{"send": send, "receive": receive, "spread": spread, "flood": flood}

const patience = 10 * time.Second

var epoch = time.Now()

func words(memory any) []uint64 {
	b := memory.(device.Memory).Bytes()
	return unsafe.Slice((*uint64)(unsafe.Pointer(&b[0])), len(b)/wordBytes)
}

func content(step uint32, word int) uint64 { return uint64(step+1)<<32 | uint64(word) }

func await(memory any, atLeast uint32) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return transfer.KernelChannel{}.WaitSignal(ctx, memory.(device.Memory).Bytes(), uint64(atLeast))
}

func send(_ int, _ device.Grid, args []any) error {
	c, first, message := transfer.KernelChannel{Handle: args[0].(uint64)}, args[1].(uint32), words(args[5])
	for step := first; step < first+args[2].(uint32); step++ {
		if err := await(args[4], step); err != nil {
			return err
		}
		time.Sleep(time.Duration(args[3].(uint64)))
		for word := range message {
			message[word] = content(step, word)
		}
		if message[0] = uint64(time.Since(epoch)); c.Handle == 0 {
			continue
		}
		if err := cmp.Or(c.Put(0), c.Signal(0, 0, 1)); err != nil {
			return err
		}
	}
	return nil
}

func receive(_ int, _ device.Grid, args []any) error {
	message, ages := words(args[2]), words(args[4])
	for step := range args[0].(uint32) {
		if err := await(args[1], step+1); err != nil {
			return err
		}
		ages[step] = uint64(time.Since(epoch)) - message[0] + 1
		for word := 1; word < len(message); word++ {
			if message[word] != content(step, word) {
				ages[step] = 0
			}
		}
		atomic.StoreUint64(&words(args[3])[0], uint64(step+1))
	}
	return nil
}

func spread(block int, _ device.Grid, args []any) error {
	part := int64(args[1].(uint64))
	return transfer.KernelChannel{Handle: args[0].(uint64)}.PutPart(0, int64(block)*part, part)
}

func flood(block int, grid device.Grid, args []any) (err error) {
	c, signals := transfer.KernelChannel{Handle: args[0].(uint64)}, int(args[2].(uint32))
	for i := block; i < int(args[1].(uint32)) && err == nil; i += grid.Blocks {
		if err = c.Put(i); err == nil && signals > 0 {
			err = c.Signal(0, int64(i%signals*wordBytes), 1)
		}
	}
	return err
}
