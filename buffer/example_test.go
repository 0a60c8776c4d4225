package buffer_test

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
)

// Errors are left out for brevity. A failure of the fill would fail the read.
func Example() {
	ctx := context.Background()
	first, _ := device.Open("host:0")
	defer first.Close()
	second, _ := device.Open("host:1")
	defer second.Close()
	shared, _ := buffer.NewContext([]*device.Device{first, second}, buffer.ContextOptions{})
	defer shared.Close()
	here, _ := shared.NewQueue(first, buffer.QueueOptions{})
	there, _ := shared.NewQueue(second, buffer.QueueOptions{})

	b, _ := shared.NewBuffer(8, buffer.Options{})
	_, _ = there.Write(ctx, b, 0, []byte("........"), buffer.Order{})
	_, _ = here.Fill(ctx, b, 2, 4, []byte("ab"), buffer.Order{})
	text := make([]byte, 8)
	_, err := there.Read(ctx, text, b, 0, buffer.Order{Block: true})
	fmt.Println(string(text), shared.Stats().MigratedBytes, err)
	// Output: ..abab.. 4 <nil>
}
