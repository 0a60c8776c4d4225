// Command buffer runs one buffer through kernels on two devices:
//
//	go run ./examples/buffer cuda host
package main

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen add.cu
//go:embed add.ptx
var addPTX string

// The same kernel for each driver: every block adds to one byte.
var source = device.Source{
	PTX:    addPTX,
	OpenCL: "kernel void add(global uchar *bytes, int amount) { bytes[get_group_id(0)] += amount; }",
	Host: map[string]device.HostKernel{"add": func(block int, _ device.Grid, args []any) error {
		args[0].(device.Memory).Bytes()[block] += byte(args[1].(int32))
		return nil
	}},
}

func main() {
	names := os.Args[1:]
	if len(names) == 0 {
		names = []string{"", "host:1"} // the best device, and one that every machine has
	}
	if len(names) != 2 {
		log.Fatal("usage: buffer [DEVICE DEVICE]")
	}
	if err := run(context.Background(), os.Stdout, names); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer, names []string) error {
	var devices []*device.Device
	for _, name := range names {
		dev, err := device.Open(name)
		if err != nil {
			return err
		}
		defer dev.Close()
		devices = append(devices, dev)
	}
	shared, err := buffer.NewContext(devices, buffer.ContextOptions{})
	if err != nil {
		return err
	}
	defer shared.Close() // with its queues and buffers

	contents := make([]byte, 8)
	whole, err := shared.NewBuffer(8, buffer.Options{Data: contents})
	if err != nil {
		return err
	}
	middle, err := whole.Sub(2, 4, buffer.ReadWrite)
	if err != nil {
		return err
	}
	// Nothing here waits or copies: each step finds the bytes of the one before.
	first, err := add(ctx, devices[0], whole, 1)
	if err != nil {
		return err
	}
	if _, err := add(ctx, devices[1], middle, 100); err != nil {
		return err
	}
	if _, err := first.Read(ctx, contents, whole, 0, buffer.Order{Block: true}); err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "%d after migrating %d bytes\n", contents, shared.Stats().MigratedBytes)
	return err
}

// add launches the kernel on a new queue of the device.
func add(ctx context.Context, dev *device.Device, b *buffer.Buffer, amount int32) (*buffer.Queue, error) {
	module, err := dev.LoadModule(source)
	if err != nil {
		return nil, err
	}
	kernel, err := module.Kernel("add")
	if err != nil {
		return nil, err
	}
	queue, err := b.Context().NewQueue(dev, buffer.QueueOptions{})
	if err != nil {
		return nil, err
	}
	_, err = queue.Launch(ctx, kernel, device.Grid{Blocks: int(b.Size())}, buffer.Order{}, b, amount)
	return queue, err
}
