package device_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/telpher-io/telpher/device"
)

func ExampleOpen() {
	dev, err := device.Open("") // a GPU if there is one, else the host
	if err != nil {
		log.Fatal(err)
	}
	queue, queueErr := dev.NewQueue(device.QueueOptions{})
	memory, allocErr := dev.Alloc(device.Local, 6)
	text := make([]byte, 6)
	err = errors.Join(queueErr, allocErr,
		queue.Fill(memory, []byte("ab")),
		queue.Read(context.Background(), text, memory),
		dev.Close(), // also releases the queue and the memory
	)
	fmt.Println(string(text), err)
	// Output: ababab <nil>
}
